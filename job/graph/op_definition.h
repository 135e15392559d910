#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "job/graph/graph.h"

namespace troupe {

class Builder;
class Backward;

// All that the compiler knows about a kind of op. The kinds that a job can name have `build`; the
// kinds that appear in graphs have the rest. Most have both.
struct OpDefinition {
  enum class Storage : uint8_t {
    kFresh,
    kView,          // The output is the input's memory.
    kInPlace,       // The outputs are the memory of as many last inputs.
    kMayOverwrite,  // The kernel also works with the output in the first input's memory.
  };

  std::string_view name;

  int least_inputs = 1;
  int most_inputs = 1;
  // Checks the inputs and attributes, emits nodes, and returns the last one's first output.
  std::function<absl::StatusOr<ValueId>(Builder&, std::span<const ValueId>, Attributes)> build;

  std::function<ShardingRule(const Graph&, const Node&)> sharding;
  // For an op that is one node until micro-batches are cut, and several from then on: emits those,
  // and returns what stands for each of the node's outputs.
  std::function<std::vector<ValueId>(Builder&, const Node&)> expand;
  // Unset: no gradient flows through.
  std::function<void(Backward&)> gradient;
  // From one rank's operand shapes, inputs first. Unset: memory traffic is what takes the time.
  std::function<double(const Attributes&, std::span<const Shape>)> flops;
  // For an op whose kernel can record a fault: the values that it takes, in words.
  std::function<std::string(const Graph&, const Node&)> accepts;
  Storage storage = Storage::kFresh;
};

}  // namespace troupe
