#include "job/passes/precision.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "job/chain.h"
#include "job/graph/loop.h"
#include "job/graph/op_definition.h"
#include "job/ops/builder.h"

namespace troupe {
namespace {

enum class Width : char {
  kWide = 'w',
  kEither = 'e',
  kEitherOnGpu = 'x',
  kNarrow = 'n',
  kNarrowOnGpu = 'g',
  kSame = 's',
};

class Narrowing {
 public:
  Narrowing(Graph& graph, bool mixed, DeviceKind device)
      : graph_(graph),
        mixed_(mixed),
        device_(device),
        demands_(graph.values.size()),
        converted_(graph.values.size(), kNoValue) {}

  void Run() {
    FindDemands();
    for (const Variable& variable : graph_.variables) {
      if (variable.stored_as_bf16) graph_.values[variable.value].type.dtype = DType::kBF16;
    }
    for (Node& node : graph_.TakeNodes()) {
      const bool same_is_narrow = SameIsNarrow(node);
      for (size_t index = 0; index < node.outputs.size(); ++index) {
        const ValueId output = node.outputs[index];
        if (IsReal(output) && WritesNarrow(node, index, same_is_narrow)) {
          graph_.values[output].type.dtype = DType::kBF16;
        }
      }
      for (size_t index = 0; index < node.inputs.size(); ++index) {
        const Width width = OfInput(node, index);
        if (width == Width::kEither) continue;
        const bool narrow = width == Width::kSame ? same_is_narrow : width == Width::kNarrow;
        node.inputs[index] = Convert(node.inputs[index], narrow, node);
      }
      Append(std::move(node));
    }
    const std::vector<int> producers = Producers(graph_);
    for (NamedValue& output : graph_.outputs) {
      output.value = Convert(output.value, false, graph_.nodes[producers[output.value]]);
    }
  }

 private:
  // What a value's readers ask of it.
  struct Demand {
    bool any_wide = false;
    bool any_narrow = false;
    bool any_either = false;

    bool only_narrow() const { return any_narrow && !any_wide && !any_either; }
    bool only_wide() const { return any_wide && !any_narrow && !any_either; }
  };

  bool IsReal(ValueId value) const { return IsFloat(graph_.type(value).dtype); }
  bool IsNarrow(ValueId value) const { return graph_.type(value).dtype == DType::kBF16; }
  bool IsPartial(ValueId value) const {
    return std::ranges::any_of(graph_.layout(value).sbp, &Sbp::is_partial);
  }

  Width Resolve(const Node& node, std::string_view letters, size_t index) const {
    const auto width = static_cast<Width>(letters[std::min(index, letters.size() - 1)]);
    if (node.Is("reshard") && (IsPartial(node.inputs[0]) || IsPartial(node.outputs[0]))) {
      return Width::kWide;
    }
    if (width == Width::kEitherOnGpu) {
      return device_ == DeviceKind::kCuda ? Width::kEither : Width::kWide;
    }
    if (width != Width::kNarrow && width != Width::kNarrowOnGpu) return width;
    const bool narrow = mixed_ && (width == Width::kNarrow || device_ == DeviceKind::kCuda);
    return narrow ? Width::kNarrow : Width::kWide;
  }
  Width OfInput(const Node& node, size_t index) const {
    return Resolve(node, node.op->widths.substr(0, node.op->widths.find('>')), index);
  }
  Width OfOutput(const Node& node, size_t index) const {
    return Resolve(node, node.op->widths.substr(node.op->widths.find('>') + 1), index);
  }

  void FindDemands() {
    graph_.ForEachResult([&](ValueId value) { demands_[value].any_wide = true; });
    for (const Node& node : std::views::reverse(graph_.nodes)) {
      const Demand after = node.outputs.empty() ? Demand() : demands_[node.outputs[0]];
      for (size_t index = 0; index < node.inputs.size(); ++index) {
        const Width width = OfInput(node, index);
        const bool passes_on = width == Width::kSame;
        Demand& demand = demands_[node.inputs[index]];
        // The terms of a tied variable's gradient are F32 like their sum.
        demand.any_wide |=
            width == Width::kWide || ((passes_on || node.Is("add")) && after.any_wide);
        demand.any_narrow |= width == Width::kNarrow || (passes_on && after.any_narrow);
        demand.any_either |= width == Width::kEither || (passes_on && after.any_either);
      }
    }
  }

  // A move converts first where it can, so that it moves half as much.
  bool SameIsNarrow(const Node& node) const {
    if (node.outputs.empty() || OfOutput(node, 0) != Width::kSame) return false;
    return demands_[node.outputs[0]].only_narrow() ||
           std::ranges::all_of(node.inputs, [&](ValueId input) { return IsNarrow(input); });
  }

  bool WritesNarrow(const Node& node, size_t index, bool same_is_narrow) const {
    const Width width = OfOutput(node, index);
    if (width == Width::kSame) return same_is_narrow;
    if (width != Width::kEither) return width == Width::kNarrow;
    const ValueId output = node.outputs[index];
    if (!mixed_ || demands_[output].any_wide) return false;
    if (demands_[output].only_narrow() || OfInput(node, 0) == Width::kNarrow) return true;
    // An activation's gradient is stored as the activation is.
    const std::vector<ChainStep> steps = StepsOf(node.op->name, node.attributes);
    if (!steps.empty() && steps[0].function >= ChainStep::Function::kReluBackward) {
      return IsNarrow(node.inputs[1]);
    }
    // A bias does not widen what it is added to, but a residual stream does.
    bool narrow = false;
    for (const ValueId input : node.inputs) {
      if (!IsReal(input) || graph_.shape(input) != graph_.shape(output)) continue;
      if (!IsNarrow(input)) return false;
      narrow = true;
    }
    return narrow;
  }

  // What a kernel can only write narrow, such as a convolution's weight gradient, is widened once
  // if no reader wants it so.
  void Append(Node node) {
    const ValueId output = node.outputs.empty() ? kNoValue : node.outputs[0];
    const bool widens = output != kNoValue && IsNarrow(output) &&
                        OfOutput(node, 0) == Width::kNarrow && demands_[output].only_wide();
    if (!widens) return graph_.nodes.push_back(std::move(node));
    node.outputs[0] = graph_.AddValue(graph_.values[output]);
    graph_.values[output].type.dtype = DType::kF32;
    graph_.nodes.push_back(node);
    Convert(node.outputs[0], false, node);
    graph_.nodes.back().outputs[0] = output;
  }

  // A narrow copy serves all readers, so a weight is converted once a step. A wide copy serves one,
  // so that a frozen variable is never kept in F32.
  ValueId Convert(ValueId value, bool narrow, const Node& reader) {
    if (!IsReal(value) || IsNarrow(value) == narrow) return value;
    if (narrow && converted_[value] != kNoValue) return converted_[value];
    const Value source = graph_.values[value];
    const bool per_micro_batch = narrow ? source.per_micro_batch : reader.per_micro_batch;
    const ChainStep store = {.output = 0};
    Builder builder(graph_, reader, reader.role);
    const ValueId copy = builder.Placed(
        builder.Emit("chain", {value}, {{narrow ? DType::kBF16 : DType::kF32, source.type.shape}},
                     WithSteps({}, {&store, 1})),
        source.layout);
    graph_.values[copy].name = absl::StrCat(source.name, narrow ? "/bf16" : "/f32");
    graph_.values[copy].per_micro_batch = per_micro_batch;
    builder.last_node().per_micro_batch = per_micro_batch;
    if (narrow) converted_[value] = copy;
    return copy;
  }

  Graph& graph_;
  const bool mixed_;
  const DeviceKind device_;
  std::vector<Demand> demands_;
  std::vector<ValueId> converted_;
};

// Tells the kernels that multiply what the job allows them.
void GrantLicences(Graph& graph, const proto::Job& job) {
  for (Node& node : graph.nodes) {
    if (!node.op->flops) continue;
    if (job.train().precision() != proto::Train::F32) node.attributes.Set("tf32", int64_t{1});
    if (job.nondeterministic()) node.attributes.Set("nondeterministic", int64_t{1});
  }
}

}  // namespace

void ChoosePrecision(Graph& graph, const proto::Job& job, DeviceKind device) {
  const bool mixed = job.train().precision() == proto::Train::BF16;
  ForEachBlock(graph, [&](Graph& block) {
    GrantLicences(block, job);
    if (mixed || std::ranges::any_of(block.variables, &Variable::stored_as_bf16)) {
      Narrowing(block, mixed, device).Run();
    }
  });
}

}  // namespace troupe
