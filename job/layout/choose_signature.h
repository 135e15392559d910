// Picks, for one op, the legal layouts that are cheapest to reach from what its inputs have.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "job/layout/layout.h"
#include "job/layout/sharding_rule.h"

namespace troupe {

struct SignatureRequest {
  const Placement* placement = nullptr;
  ShardingRule rule;
  OperandShapes operands;
  std::vector<int64_t> bytes;  // Of each operand.
  // For each input, the layouts that it already exists in, the preferred one first.
  std::vector<std::vector<const Layout*>> available;
  // What the first output should be, if anything. When `required`, it is resharded to that.
  Sbps wanted;
  bool required = false;
  // Let a partial sum pass even into a larger tensor, as a gradient does on its way to a variable.
  bool prefers_partial = false;
  // For each mesh axis, the factor to split whatever that costs, or Factor::kAbsent. May be empty.
  std::vector<int> dictated;
};

struct ChosenSignature {
  std::vector<Layout> operands;  // For each input, then each output.
  std::vector<int> twice_axes;   // The mesh axes that split a factor which `reduces_twice`.
};

// All-broadcast is always legal, so there always is one.
ChosenSignature ChooseSignature(const SignatureRequest& request);

// Remembers ChooseSignature's answers, since a model's layers ask the same few questions.
class SignatureCache {
 public:
  const ChosenSignature& Choose(const SignatureRequest& request);

 private:
  std::unordered_map<std::string, ChosenSignature> known_;  // By the bytes of the request.
  std::vector<int64_t> key_;                                // Kept for its memory.
};

// The SBP that a tensor has, without further collectives, once it is sent to `placement`.
Sbps SbpOnArrival(const Layout& layout, const Placement* placement);

}  // namespace troupe
