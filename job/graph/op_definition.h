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
  // From the types of one rank's operands, inputs first: the bytes of workspace in which a GPU runs
  // the op at full speed. Unset: the workspace that all kernels share is enough.
  std::function<int64_t(const Attributes&, std::span<const TensorType>)> gpu_workspace;
  // For an op whose kernel can record a fault: the values that it takes, in words.
  std::function<std::string(const Graph&, const Node&)> accepts;
  Storage storage = Storage::kFresh;
  // How its kernel takes floats under mixed precision: a letter for each input, '>', and one for
  // each output, where the last letter of a side also serves all later operands.
  //   w  wide: as F32
  //   n  narrow: as BF16             g  narrow on a GPU, and wide on a CPU
  //   e  as either F32 or BF16       x  either on a GPU, and wide on a CPU
  //   s  as either, but the same for all operands with this letter
  std::string_view widths = "w>w";
  // An input whose memory can take the first output, once nothing else needs it. -1: none.
  int spare_input = -1;
  bool fused = false;  // Made once layouts are chosen, so it needs no sharding rule.

  // Otherwise it is a source, a loop, or a part of the step that only passes add.
  bool is_ordinary() const { return fused || sharding != nullptr; }
};

}  // namespace troupe
