// How an op may be sharded, stated as in einsum, and the legal layouts that follow from that.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/shape.h"
#include "job/layout/layout.h"

namespace troupe {

// Axes of an op's operands that can be split together. An input that lacks the factor is then
// broadcast, and an output that lacks it is a partial sum.
struct Factor {
  static constexpr int kAbsent = -1;

  std::vector<int> axes;  // For each input, then each output.
  // For a reduction that is not a sum, such as max. The output's axis gets a row for each shard,
  // and the op then runs again over those rows.
  bool reduces_twice = false;
  // LegalSignatures leaves it out. Its kernels go by where their shard starts, which a micro-batch
  // does not know, and it pays only where job/passes/dictated_splits.h asks for it.
  bool only_on_request = false;
};

struct ShardingRule {
  std::vector<Factor> factors;
  // Sets of inputs in which the op is jointly linear, so that partial sums may pass through.
  std::vector<std::vector<int>> linear_in;
};

// A factor for each letter of the operands' labels, as in {"ik", "kj", "ij"}. An axis labelled '_'
// is never split.
std::vector<Factor> FactorsOf(std::span<const std::string> labels);
inline std::vector<Factor> FactorsOf(std::initializer_list<std::string> labels) {
  return FactorsOf(std::span(labels.begin(), labels.size()));
}

// A distinct capital letter for each of `axes` axes, which leaves small letters for an op's own.
std::string AxisLabels(size_t axes);

// One legal way to run an op along one mesh axis.
struct Signature {
  Sbps operands;  // For each input, then each output.
  int factor = Factor::kAbsent;
  // A split factor's axes may differ in size, as in a reshape. Each is cut into this many blocks.
  int64_t blocks = 0;
};

// An op's operands, as the rule numbers them.
struct OperandShapes {
  std::vector<const Shape*> shapes;
  int inputs = 0;
};

// The signatures for a mesh axis of `parts` ranks, all-broadcast first. `current` holds the inputs'
// present SBP, so that a split in blocks can be carried on as it is.
std::vector<Signature> LegalSignatures(const ShardingRule& rule, const OperandShapes& operands,
                                       std::span<const Sbp> current, int64_t parts);

// The signature that cuts a factor into `blocks` blocks.
Signature SplitSignature(const ShardingRule& rule, const OperandShapes& operands, int factor,
                         int64_t blocks);

}  // namespace troupe
