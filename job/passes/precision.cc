#include "job/passes/precision.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>
#include <utility>
#include <vector>

#include "job/graph/loop.h"
#include "job/kinds/chain.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/layers.h"
#include "job/kinds/step.h"
#include "job/ops/builder.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

class PrecisionChooser {
 public:
  PrecisionChooser(Graph& graph, bool mixed, bool sums_in_bf16, DeviceKind device)
      : graph_(graph),
        mixed_(mixed),
        sums_in_bf16_(sums_in_bf16),
        device_(device),
        constants_(graph.values.size()),
        demands_(graph.values.size()),
        converted_(graph.values.size(), kNoValue) {}

  void Run() {
    for (const Node& node : graph_.nodes) {
      if (node.Is(ops::kConstant)) constants_[node.outputs[0]] = node.op.As<ops::Constant>().value;
    }
    FindDemands();
    for (const Variable& variable : graph_.variables) {
      if (variable.stored_as_bf16) graph_.values[variable.value].type.dtype = DType::kBF16;
    }
    graph_.DrainNodes([&](Node node) {
      const bool same_is_bf16 = SameIsBF16(node);
      for (size_t index = 0; index < node.outputs.size(); ++index) {
        const ValueId output = node.outputs[index];
        if (HoldsFloats(output) && WritesBF16(node, index, same_is_bf16)) {
          graph_.values[output].type.dtype = DType::kBF16;
        }
      }
      for (size_t index = 0; index < node.inputs.size(); ++index) {
        const Precision precision = OfInput(node, index);
        if (precision == Precision::kEither) continue;
        const bool bf16 =
            precision == Precision::kSame ? same_is_bf16 : precision == Precision::kBF16;
        node.inputs[index] = Convert(node.inputs[index], bf16, node);
      }
      Append(std::move(node));
    });
    const std::vector<int> producers = Producers(graph_);
    for (NamedValue& output : graph_.outputs) {
      output.value = Convert(output.value, false, graph_.nodes[producers[output.value]]);
    }
  }

 private:
  // What a value's readers ask of it.
  struct Demand {
    bool any_f32 = false;
    bool any_bf16 = false;
    bool any_either = false;

    bool only_bf16() const { return any_bf16 && !any_f32 && !any_either; }
    bool only_f32() const { return any_f32 && !any_bf16 && !any_either; }
  };

  bool HoldsFloats(ValueId value) const { return IsFloat(graph_.type(value).dtype); }
  bool IsBF16(ValueId value) const { return graph_.type(value).dtype == DType::kBF16; }
  bool IsConstant(ValueId value) const {
    return value < constants_.size() && constants_[value].has_value();
  }
  // Masks often fill in the lowest F32 value, which would round to minus infinity.
  bool OverflowsBF16(ValueId value) const {
    constexpr double kLargestBF16 = 0x1.FEp127;
    if (!IsConstant(value)) return false;
    return std::isfinite(*constants_[value]) && std::abs(*constants_[value]) > kLargestBF16;
  }
  bool IsPartial(ValueId value) const {
    return std::ranges::any_of(graph_.layout(value).sbp, &Sbp::is_partial);
  }

  // What a definition's precision comes to on this device and in this job: one of the first four.
  Precision Resolve(const Node& node, Precision precision) const {
    if (node.Is(ops::kReshard) && !sums_in_bf16_ &&
        (IsPartial(node.inputs[0]) || IsPartial(node.outputs[0]))) {
      return Precision::kF32;
    }
    if (precision == Precision::kEitherOnGpu) {
      return device_ == DeviceKind::kCuda ? Precision::kEither : Precision::kF32;
    }
    if (precision != Precision::kBF16 && precision != Precision::kBF16OnGpu) return precision;
    const bool bf16 = mixed_ && (precision == Precision::kBF16 || device_ == DeviceKind::kCuda);
    return bf16 ? Precision::kBF16 : Precision::kF32;
  }
  Precision OfInput(const Node& node, size_t index) const {
    return Resolve(node, DefinitionOf(node).precisions.OfInput(index));
  }
  Precision OfOutput(const Node& node, size_t index) const {
    return Resolve(node, DefinitionOf(node).precisions.OfOutput(index));
  }

  void FindDemands() {
    graph_.ForEachResult([&](ValueId value) { demands_[value].any_f32 = true; });
    for (const Node& node : std::views::reverse(graph_.nodes)) {
      const Demand after = node.outputs.empty() ? Demand() : demands_[node.outputs[0]];
      for (size_t index = 0; index < node.inputs.size(); ++index) {
        const Precision precision = OfInput(node, index);
        const bool passes_on = precision == Precision::kSame;
        Demand& demand = demands_[node.inputs[index]];
        // The terms of a tied variable's gradient are F32 like their sum.
        demand.any_f32 |=
            precision == Precision::kF32 || ((passes_on || node.Is(ops::kAdd)) && after.any_f32);
        demand.any_bf16 |= precision == Precision::kBF16 || (passes_on && after.any_bf16);
        demand.any_either |= precision == Precision::kEither || (passes_on && after.any_either);
        // The gradient of a maximum finds it again by equality. The maximum read F32, so a
        // recomputed copy of what it read must be F32 too.
        demand.any_f32 |=
            node.Is(ops::kEqual) && node.role == Role::kBackward && !IsConstant(node.inputs[1]);
      }
    }
  }

  // A move converts first where it can, so that it moves half as much.
  bool SameIsBF16(const Node& node) const {
    if (node.outputs.empty() || OfOutput(node, 0) != Precision::kSame) return false;
    return demands_[node.outputs[0]].only_bf16() ||
           std::ranges::all_of(node.inputs, [&](ValueId input) { return IsBF16(input); });
  }

  bool WritesBF16(const Node& node, size_t index, bool same_is_bf16) const {
    const Precision precision = OfOutput(node, index);
    if (precision == Precision::kSame) return same_is_bf16;
    if (precision != Precision::kEither) return precision == Precision::kBF16;
    const ValueId output = node.outputs[index];
    if (!mixed_ || demands_[output].any_f32) return false;
    if (demands_[output].only_bf16() || OfInput(node, 0) == Precision::kBF16) return true;
    // An activation's gradient is stored as the activation is.
    const ScalarFunction* function = FindScalarFunction(node.op.kind());
    if (function != nullptr && function->is_backward) return IsBF16(node.inputs[1]);
    // A bias does not widen what it is added to, but a residual stream does.
    bool bf16 = false;
    for (const ValueId input : node.inputs) {
      if (node.Is(ops::kWhere) && OverflowsBF16(input)) return false;
      if (!HoldsFloats(input) || graph_.shape(input) != graph_.shape(output)) continue;
      if (!IsBF16(input)) return false;
      bf16 = true;
    }
    return bf16;
  }

  // What a kernel can only write as BF16, such as a convolution's weight gradient, is widened once
  // if no reader wants it so.
  void Append(Node node) {
    const ValueId output = node.outputs.empty() ? kNoValue : node.outputs[0];
    const bool widens = output != kNoValue && IsBF16(output) &&
                        OfOutput(node, 0) == Precision::kBF16 && demands_[output].only_f32();
    if (!widens) return graph_.nodes.push_back(std::move(node));
    node.outputs[0] = graph_.AddValue(graph_.values[output]);
    graph_.values[output].type.dtype = DType::kF32;
    graph_.nodes.push_back(node);
    Convert(node.outputs[0], false, node);
    graph_.nodes.back().outputs[0] = output;
  }

  // A BF16 copy serves all readers, so a weight is converted once a step. An F32 copy serves one,
  // so that a frozen variable is never kept in F32.
  ValueId Convert(ValueId value, bool bf16, const Node& reader) {
    if (!HoldsFloats(value) || IsBF16(value) == bf16) return value;
    if (bf16 && converted_[value] != kNoValue) return converted_[value];
    const Value source = graph_.values[value];
    const bool per_micro_batch = bf16 ? source.per_micro_batch : reader.per_micro_batch;

    Builder builder(graph_, reader, reader.role);
    const ValueId copy = builder.Placed(builder.Emit(ConvertingChain(), {value}), source.layout);
    graph_.values[copy].type.dtype = bf16 ? DType::kBF16 : DType::kF32;
    graph_.values[copy].name = absl::StrCat(source.name, bf16 ? "/bf16" : "/f32");
    graph_.values[copy].per_micro_batch = per_micro_batch;
    builder.last_node().per_micro_batch = per_micro_batch;
    if (bf16) converted_[value] = copy;
    return copy;
  }

  Graph& graph_;
  const bool mixed_;
  const bool sums_in_bf16_;  // Across ranks. A variable's gradient is F32 all the same.
  const DeviceKind device_;
  std::vector<std::optional<double>> constants_;
  std::vector<Demand> demands_;
  ValueIds converted_;
};

// Tells the kernels that multiply what the job allows them.
void SetMathModes(Graph& graph, const proto::Job& job) {
  for (Node& node : graph.nodes) {
    if (const auto math_mode = DefinitionOf(node).math_mode) {
      math_mode(node.op) = {.tf32 = job.train().precision() != proto::Train::F32,
                            .nondeterministic = job.nondeterministic(),
                            .bf16 = job.train().precision() == proto::Train::BF16};
    }
  }
}

}  // namespace

bool ChoosePrecision(Graph& graph, const proto::Job& job, DeviceKind device) {
  if (job.train().precision() == proto::Train::F32 && !job.nondeterministic() &&
      std::ranges::none_of(graph.variables, &Variable::stored_as_bf16)) {
    return false;
  }
  const bool mixed = job.train().precision() == proto::Train::BF16;
  bool attends = false;
  ForEachBlock(graph, [&](Graph& block) {
    attends |=
        std::ranges::any_of(block.nodes, [](const Node& node) { return node.Is(ops::kAttention); });
    SetMathModes(block, job);
    if (mixed || std::ranges::any_of(block.variables, &Variable::stored_as_bf16)) {
      PrecisionChooser(block, mixed, mixed && job.train().bf16_on_the_wire(), device).Run();
    }
  });
  if (attends && device == DeviceKind::kCuda && job.train().precision() == proto::Train::TF32) {
    graph.notices.emplace_back(
        "attention runs without tensor cores in TF32, and so is slow; `precision: BF16` uses them");
  }
  return true;
}

}  // namespace troupe
