#include "job/graph/graph.h"

#include <algorithm>
#include <utility>

#include "job/graph/loop.h"

namespace troupe {

ops::OptionalInput Node::AddInput(ValueId value) {
  inputs.push_back(value);
  return {static_cast<int>(inputs.size()) - 1};
}

ops::OptionalOutput Node::AddOutput(ValueId value) {
  outputs.push_back(value);
  return {static_cast<int>(outputs.size()) - 1};
}

std::vector<TensorType> Loop::ResultTypes(const Graph& outer,
                                          std::span<const ValueId> inputs) const {
  std::vector<TensorType> types;
  for (const ValueId state : inputs.first(states)) types.push_back(outer.type(state));
  types.push_back({DType::kI64});
  for (const NamedValue& row : std::span(body.outputs).subspan(states)) {
    Shape& stack = types.emplace_back(body.type(row.value)).shape;
    stack.insert(stack.begin(), max_iterations);
  }
  return types;
}

ValueId Graph::AddValue(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size()) - 1;
}

const Placement* Graph::Intern(Placement placement) {
  for (const auto& known : placements) {
    if (known->ranks() == placement.ranks() && known->mesh() == placement.mesh())
      return known.get();
  }
  return placements.emplace_back(std::make_shared<const Placement>(std::move(placement))).get();
}

OperandShapes Graph::ShapesOf(const Node& node) const {
  OperandShapes operands{.inputs = static_cast<int>(node.inputs.size())};
  operands.shapes.reserve(node.inputs.size() + node.outputs.size());
  for (const ValueId input : node.inputs) operands.shapes.push_back(&shape(input));
  for (const ValueId output : node.outputs) operands.shapes.push_back(&shape(output));
  return operands;
}

const std::string& Graph::NameOf(const Node& node) const {
  if (!node.label.empty()) return node.label;
  return node.outputs.empty() ? origins[node.origin].name : values[node.outputs[0]].name;
}

std::vector<int> Producers(const Graph& graph) {
  std::vector<int> producers(graph.values.size(), -1);
  for (int index = 0; index < graph.nodes.size(); ++index) {
    for (const ValueId output : graph.nodes[index].outputs) producers[output] = index;
  }
  return producers;
}

std::vector<int> UseCounts(const Graph& graph) {
  std::vector<int> counts(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) ++counts[input];
  }
  return counts;
}

std::vector<bool> DependsOn(const Graph& graph, OpKind kind) {
  std::vector<bool> depends(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (!node.Is(kind) && !AnyMarked(node.inputs, depends)) continue;
    for (const ValueId output : node.outputs) depends[output] = true;
  }
  return depends;
}

void MarkAncestors(const Graph& graph, std::vector<bool>& marked) {
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (!AnyMarked(node->outputs, marked)) continue;
    for (const ValueId input : node->inputs) marked[input] = true;
  }
}

bool AnyMarked(const ValueIds& values, const std::vector<bool>& marked) {
  return std::ranges::any_of(values, [&](ValueId value) { return marked[value]; });
}

}  // namespace troupe
