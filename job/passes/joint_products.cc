#include "job/passes/joint_products.h"

#include <algorithm>
#include <map>
#include <utility>

#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "job/kinds/step.h"
#include "job/ops/builder.h"

namespace troupe {
namespace {

int LastAxis(const Graph& graph, ValueId value) {
  return static_cast<int>(graph.shape(value).size()) - 1;
}

bool CutsLastAxis(const Graph& graph, const Node& node) {
  if (!node.Is(ops::kSlice, ops::kSplit)) return false;
  const int64_t axis =
      node.Is(ops::kSlice) ? node.op.As<ops::Slice>().axis : node.op.As<ops::Split>().axis;
  return axis == LastAxis(graph, node.inputs[0]);
}

class Separator {
 public:
  explicit Separator(Graph& graph)
      : graph_(graph),
        producers_(Producers(graph)),
        uses_(UseCounts(graph)),
        old_(std::exchange(graph.nodes, {})) {
    graph.ForEachResult([&](ValueId value) { ++uses_[value]; });
    for (const Node& node : old_) {
      if (CutsLastAxis(graph, node)) ++cuts_[node.inputs[0]];
    }
  }

  std::vector<WeightPart> Run(const std::function<bool(const Node&)>& wanted) && {
    for (const Node& node : old_) {
      const bool separates = CutsLastAxis(graph_, node) && wanted(node) &&
                             cuts_[node.inputs[0]] == uses_[node.inputs[0]] &&
                             Products(node.inputs[0], node, 0) > 0;
      if (separates) {
        Separate(node);
      } else {
        graph_.nodes.push_back(node);
      }
    }
    return std::move(parts_);
  }

 private:
  static constexpr int kNever = -1000;

  const Node& ProducerOf(ValueId value) const { return old_[producers_[value]]; }

  // Whether the value is repeated along the columns, and so serves every part as it is.
  bool IsRepeated(ValueId value) const {
    return graph_.shape(value).empty() || graph_.shape(value).back() == 1;
  }

  // How many products the value adds up, or less than 0 if it cannot be had in parts. An adapter
  // such as LoRA adds a second.
  int Products(ValueId value, const Node& cut, int depth) const {
    constexpr int kDeepest = 6;
    const Node& node = ProducerOf(value);
    if (depth > 0 && (IsRepeated(value) || node.Is(ops::kVariable))) return 0;
    if (depth == kDeepest || (depth > 0 && uses_[value] > 1) || node.placement != cut.placement ||
        !node.required_sbp.empty()) {
      return kNever;
    }
    if (node.Is(ops::kMatmul)) {
      const ValueId weight = node.inputs[1];
      return ProducerOf(weight).Is(ops::kVariable) && graph_.shape(weight).size() == 2 ? 1 : kNever;
    }
    if (!node.Is(ops::kAdd, ops::kMul, ops::kScale)) return kNever;
    int products = 0;
    for (const ValueId input : node.inputs) products += Products(input, cut, depth + 1);
    return products;
  }

  void Separate(const Node& cut) {
    int64_t start = cut.Is(ops::kSlice) ? cut.op.As<ops::Slice>().start : 0;
    for (const ValueId output : cut.outputs) {
      const int64_t size = graph_.shape(output).back();
      const ValueId part = PartOf(cut.inputs[0], cut, start, size);
      Builder builder(graph_, cut, cut.role);
      builder.Emit(ops::kIdentity, {part});
      Node& last = builder.last_node();
      last.outputs = {output};
      last.required_sbp = cut.required_sbp;
      last.recompute = cut.recompute;
      start += size;
    }
  }

  ValueId PartOf(ValueId value, const Node& cut, int64_t start, int64_t size) {
    const Node& node = ProducerOf(value);
    if (node.Is(ops::kVariable))
      return SliceWeight(value, LastAxis(graph_, value), cut, start, size);
    ValueIds inputs = node.inputs;
    if (node.Is(ops::kMatmul)) {
      const int columns = node.op.As<ops::Matmul>().transpose_b ? 0 : 1;
      inputs[1] = SliceWeight(inputs[1], columns, cut, start, size);
    } else {
      for (ValueId& input : inputs) {
        if (!IsRepeated(input)) input = PartOf(input, cut, start, size);
      }
    }
    Builder builder(graph_, node, node.role);
    const ValueId part = builder.Emit(node.op, std::move(inputs));
    builder.last_node().recompute = node.recompute;
    return part;
  }

  ValueId SliceWeight(ValueId variable, int axis, const Node& cut, int64_t start, int64_t size) {
    Builder builder(graph_, cut, cut.role);
    const ValueId part = builder.Slice(variable, axis, start, size);
    graph_.values[part].name =
        absl::StrCat(graph_.values[variable].name, "[", start, ":", start + size, "]");
    for (const Sbp& entry : cut.required_sbp) {
      const bool splits = entry.Splits(LastAxis(graph_, cut.inputs[0]));
      builder.last_node().required_sbp.push_back(splits ? Sbp::Split(axis) : Sbp::Any());
    }
    parts_.push_back({cut.origin, variable, part, axis});
    return part;
  }

  Graph& graph_;
  const std::vector<int> producers_;
  std::vector<int> uses_;
  const std::deque<Node> old_;
  std::map<ValueId, int> cuts_;  // How many of a value's uses cut its last axis.
  std::vector<WeightPart> parts_;
};

}  // namespace

std::vector<WeightPart> SeparateProducts(Graph& graph,
                                         const std::function<bool(const Node&)>& wanted) {
  const auto is_candidate = [&](const Node& node) {
    return CutsLastAxis(graph, node) && wanted(node);
  };
  if (std::ranges::none_of(graph.nodes, is_candidate)) return {};
  return Separator(graph).Run(wanted);
}

bool SeparateSplitProducts(Graph& graph) {
  const auto splits_columns = [&](const Node& node) {
    return std::ranges::count(node.required_sbp, Sbp::Split(LastAxis(graph, node.inputs[0]))) > 0;
  };
  return !SeparateProducts(graph, splits_columns).empty();
}

}  // namespace troupe
