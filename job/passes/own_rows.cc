#include "job/passes/own_rows.h"

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "job/kinds/experts.h"
#include "job/kinds/indexing.h"
#include "job/kinds/products.h"
#include "job/kinds/step.h"
#include "job/layout/reshard.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

// Says which rank each row belongs to.
struct Routes {
  ValueId ids = kNoValue;
  int64_t experts = 0;
  std::vector<int> mesh_axes;  // That split the experts.

  bool operator==(const Routes&) const = default;
};

// Of a node that touches a row only on the rank that has its expert. An embedding is how a model
// looks up its experts' biases.
std::optional<Routes> RoutesOf(const Graph& graph, const Node& node) {
  const bool routed = node.Is(ops::kRoutedMatmul, ops::kRoutedMatmulBackwardWeight);
  if (!routed && !node.Is(ops::kEmbedding, ops::kEmbeddingBackward)) return std::nullopt;
  const ValueId table = node.Is(ops::kRoutedMatmul) ? node.inputs[1]
                        : node.Is(ops::kEmbedding)  ? node.inputs[0]
                                                    : node.outputs[0];
  Routes routes = {node.inputs[routed ? 2 : 1], graph.shape(table)[0]};
  const Sbps& sbp = graph.layout(table).sbp;
  for (int axis = 0; axis < sbp.size(); ++axis) {
    if (sbp[axis].Splits(0) && sbp[axis].unit != 1) return std::nullopt;
    if (sbp[axis].Splits(0)) routes.mesh_axes.push_back(axis);
  }
  return routes;
}

class RowTracer {
 public:
  explicit RowTracer(Graph& graph)
      : graph_(graph), readers_(graph.values.size()), is_result_(graph.values.size()) {
    for (const Node& node : graph.nodes) {
      for (const ValueId input : node.inputs) readers_[input].push_back(&node);
    }
    graph.ForEachResult([&](ValueId value) { is_result_[value] = true; });
  }

  // Whether nothing depends on the rows of `start` that belong to other ranks.
  bool OnlyOwnRowsCount(ValueId start, const Routes& routes) const {
    std::set<ValueId> seen = {start};
    for (ValueIds waiting = {start}; !waiting.empty();) {
      const ValueId value = waiting.back();
      waiting.pop_back();
      if (is_result_[value]) return false;
      for (const Node* reader : readers_[value]) {
        if (ReadsOwnRows(*reader, value, routes)) continue;
        if (!WorksRowByRow(*reader, value, graph_.shape(routes.ids))) return false;
        for (const ValueId output : reader->outputs) {
          if (seen.insert(output).second) waiting.push_back(output);
        }
      }
    }
    return true;
  }

 private:
  bool ReadsOwnRows(const Node& node, ValueId value, const Routes& routes) const {
    const bool is_table =
        node.Is(ops::kEmbedding) || (node.Is(ops::kRoutedMatmul) && node.inputs[1] == value);
    return !is_table && RoutesOf(graph_, node) == routes;
  }

  bool WorksRowByRow(const Node& node, ValueId value, const Shape& rows) const {
    const OpDefinition& definition = DefinitionOf(node);
    if (!definition.sharding || definition.accepts || node.Is(ops::kAccumulate, ops::kKeep))
      return false;
    const ShardingRule rule = definition.sharding(graph_, node);
    const OperandShapes operands = graph_.ShapesOf(node);
    for (int axis = 0; axis < rows.size(); ++axis) {
      const auto keeps_axis = [&](const Factor& factor) {
        for (int operand = 0; operand < factor.axes.size(); ++operand) {
          if (operand < operands.inputs && node.inputs[operand] != value) continue;
          if (factor.axes[operand] != axis || (*operands.shapes[operand])[axis] != rows[axis])
            return false;
        }
        return !factor.reduces_twice;
      };
      if (rows[axis] > 1 && std::ranges::none_of(rule.factors, keeps_axis)) return false;
    }
    return true;
  }

  const Graph& graph_;
  std::vector<std::vector<const Node*>> readers_;
  std::vector<bool> is_result_;
};

}  // namespace

bool KeepOwnRows(Graph& graph) {
  if (std::ranges::none_of(graph.nodes,
                           [](const Node& node) { return node.Is(ops::kRoutedMatmul); }))
    return false;
  const std::vector<int> producers = Producers(graph);
  const RowTracer tracer(graph);
  bool changed = false;
  for (Node& node : graph.nodes) {
    if (!node.Is(ops::kReshard)) continue;
    const ValueId terms = node.inputs[0];
    const Node& producer = graph.nodes[producers[terms]];
    if (!producer.Is(ops::kRoutedMatmul, ops::kEmbedding)) continue;
    const std::optional<Routes> routes = RoutesOf(graph, producer);
    const std::vector<ReshardStep> steps =
        PlanReshard(graph.shape(terms), graph.layout(terms), graph.layout(node.outputs[0]));
    if (!routes || steps.size() != 1 || steps[0].kind != ReshardStep::Kind::kAllReduce ||
        steps[0].mesh_axes != routes->mesh_axes ||
        !tracer.OnlyOwnRowsCount(node.outputs[0], *routes)) {
      continue;
    }
    node.op = ops::kOwnRows;
    node.cause.clear();
    changed = true;
  }
  return changed;
}

}  // namespace troupe
