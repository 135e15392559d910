// All that the compiler knows about a kind of op in a graph.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "job/graph/graph.h"
#include "job/kinds/device_kind.h"
#include "job/kinds/op.h"

namespace troupe {

class Builder;
class Backward;

// The types of a node's inputs, without copying them.
class InputTypes {
 public:
  InputTypes(const Graph& graph, std::span<const ValueId> inputs)
      : graph_(graph), inputs_(inputs) {}

  size_t size() const { return inputs_.size(); }
  const TensorType& operator[](size_t index) const { return graph_.type(inputs_[index]); }
  const Shape& shape(size_t index) const { return (*this)[index].shape; }

 private:
  const Graph& graph_;
  std::span<const ValueId> inputs_;
};

using OutputTypes = std::vector<TensorType>;
// Unset if the op cannot take such inputs.
using Inferred = std::optional<OutputTypes>;

// How a kernel can take a float operand under mixed precision. It computes in float32 either way.
enum class Precision : uint8_t {
  kF32,
  kBF16,
  kEither,
  kSame,         // Either, but the same for all of the op's operands that say this.
  kBF16OnGpu,    // F32 on a CPU.
  kEitherOnGpu,  // F32 on a CPU.
};

// The last entry of a list also serves all later operands.
struct OperandPrecisions {
  std::vector<Precision> inputs = {Precision::kF32};
  std::vector<Precision> outputs = {Precision::kF32};

  Precision OfInput(size_t index) const {
    return index < inputs.size() ? inputs[index] : inputs.back();
  }
  Precision OfOutput(size_t index) const {
    return index < outputs.size() ? outputs[index] : outputs.back();
  }
};

// Where each axis of an image goes when its channels are stored last.
inline constexpr std::array<int, 4> kChannelsLastAxis = {0, 3, 1, 2};

struct OpDefinition {
  enum class Storage : uint8_t {
    kFresh,
    kView,          // The output is the input's memory.
    kInPlace,       // The outputs are the memory of as many last inputs.
    kMayOverwrite,  // The kernel also works with the output in the first input's memory.
  };

  // How many inputs it has besides the optional ones, or with `variadic`, at least has.
  int inputs = 1;
  bool variadic = false;
  // It is called only with that many inputs. Any float counts as F32 here, since `precisions` says
  // which may be BF16.
  std::function<Inferred(const Op&, const InputTypes&)> infer;
  // For an op whose attributes hold sizes: sets them from its operands' shapes, after a pass has
  // changed those.
  std::function<void(Op&, const OperandShapes&)> resize;

  std::function<ShardingRule(const Graph&, const Node&)> sharding;
  // For a composition of other ops, which needs no kernel. It is one node until micro-batches are
  // cut. This then emits the others, and returns what stands for each of the node's outputs.
  std::function<ValueIds(Builder&, const Node&)> expand;
  // Unset: no gradient flows through.
  std::function<void(Backward&)> gradient;
  // Gradients flow back from every float output, and not only from the first. Otherwise the others
  // are values that the op saves for its gradient.
  bool all_outputs_differentiable = false;

  // From one rank's operand shapes, inputs first. Unset: memory traffic is what takes the time.
  std::function<double(const Op&, std::span<const Shape>)> flops;
  // From the types of one rank's operands, inputs first: the bytes of workspace in which the op
  // runs at full speed. A CPU's kernels have them on top of the workspace that all kernels share.
  // Unset: that one is enough.
  std::function<int64_t(const Op&, std::span<const TensorType>, DeviceKind)> workspace;
  // For an op whose kernel can record a fault: the values that it takes, in words.
  std::function<std::string(const Graph&, const Node&)> accepts;
  Storage storage = Storage::kFresh;
  // An input whose memory can take the first output, once nothing else needs it.
  ops::OptionalInput (*spare_input)(const Op&) = nullptr;
  OperandPrecisions precisions;

  // Each gives that attribute, to be changed, of the kinds that have it.
  ops::Random& (*random)(Op&) = nullptr;
  ops::MathMode& (*math_mode)(Op&) = nullptr;
  // Whether its kernel reads the step or the micro-batch of its launch. Unset: it does not.
  bool (*reads_step)(const Op&) = nullptr;

  // Its form for images whose channels are last. Unset: it has none, or is elementwise.
  void (*to_channels_last)(Op&) = nullptr;
  bool prefers_channels_last = false;  // That form is worth transposing its operands for.

  // Whether it is in a form that fusion makes once layouts are chosen, which `sharding` does not
  // describe. Unset: it has no such form.
  bool (*is_fused)(const Op&) = nullptr;

  // Otherwise it is a source, a loop, or a part of the step that only passes add.
  bool is_ordinary() const { return is_fused != nullptr || sharding != nullptr; }
};

}  // namespace troupe
