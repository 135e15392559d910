#include "job/fusion/rewriter.h"

#include <algorithm>
#include <ranges>

#include "job/kinds/movement.h"
#include "job/ops/registry.h"

namespace troupe {

std::vector<bool> ChangingValues(const Graph& graph) {
  std::vector<bool> changing(graph.values.size());
  bool any = false;
  for (const Node& node : graph.nodes) {
    if (node.role != Role::kUpdate && DefinitionOf(node).storage == OpDefinition::Storage::kInPlace)
      any = changing[node.inputs.back()] = true;
  }
  if (!any) return changing;
  for (const Node& node : graph.nodes) {
    if (IsView(node) && changing[node.inputs[0]]) changing[node.outputs[0]] = true;
  }
  return changing;
}

std::vector<int> UsesWithResults(Graph& graph) {
  std::vector<int> uses = UseCounts(graph);
  graph.ForEachResult([&](ValueId value) { ++uses[value]; });
  return uses;
}

void Rewriter::Append(Node node) {
  producers_.resize(graph_.values.size(), -1);
  for (const ValueId output : node.outputs) {
    producers_[output] = static_cast<int>(graph_.nodes.size());
  }
  graph_.nodes.push_back(std::move(node));
}

void Rewriter::Define(ValueId output, const Node& like, Op op, ValueIds inputs) {
  Append({.op = std::move(op),
          .inputs = std::move(inputs),
          .outputs = {output},
          .placement = like.placement,
          .origin = like.origin,
          .role = like.role,
          .per_micro_batch = graph_.values[output].per_micro_batch});
}

void Rewriter::DefineAsReshape(ValueId output, const Node& like, ValueId input) {
  Define(output, like, ops::kReshape({graph_.shape(output)}), {input});
}

ValueId Rewriter::NewValue(ValueId like, Shape shape) {
  Value value = graph_.values[like];
  value.type.shape = std::move(shape);
  return graph_.AddValue(std::move(value));
}

ValueId Rewriter::BeneathViews(ValueId value) const {
  while (IsView(ProducerOf(value))) value = ProducerOf(value).inputs[0];
  return value;
}

void Rewriter::DropUnread() {
  std::vector<int> uses = UsesWithResults(graph_);
  for (Node& node : std::views::reverse(graph_.nodes)) {
    const bool is_read =
        std::ranges::any_of(node.outputs, [&](ValueId output) { return uses[output] > 0; });
    if (is_read || !DefinitionOf(node).is_ordinary()) continue;
    for (const ValueId input : node.inputs) --uses[input];
    node.op = {};
  }
  std::erase_if(graph_.nodes, [](const Node& node) { return !node.op; });
}

}  // namespace troupe
