#include "job/passes/unflatten_losses.h"

#include <algorithm>
#include <map>
#include <utility>

#include "job/kinds/losses.h"
#include "job/kinds/movement.h"
#include "job/kinds/reductions.h"
#include "job/ops/builder.h"
#include "job/passes/results.h"

namespace troupe {
namespace {

bool HasContextAxis(const Placement& placement) {
  for (int axis = 0; axis < placement.axes(); ++axis) {
    if (placement.mesh()[axis] > 1 && placement.AxisName(axis) == kContextAxis) return true;
  }
  return false;
}

}  // namespace

bool UnflattenLosses(Graph& graph) {
  if (std::ranges::none_of(graph.placements,
                           [](const auto& each) { return HasContextAxis(*each); }))
    return false;
  std::map<ValueId, ValueId> sources;  // Of reshapes.
  const auto source_of = [&](ValueId value) {
    return sources.contains(value) ? sources.at(value) : value;
  };
  graph.DrainNodes([&](Node node) {
    if (node.Is(ops::kReshape)) sources[node.outputs[0]] = source_of(node.inputs[0]);
    const ValueId logits = IsCrossEntropy(node) ? source_of(node.inputs[0]) : kNoValue;
    if (logits == kNoValue || graph.shape(logits).size() <= graph.shape(node.inputs[0]).size() ||
        graph.shape(logits).back() != graph.shape(node.inputs[0]).back() ||
        !node.required_sbp.empty()) {
      return graph.nodes.push_back(std::move(node));
    }
    Builder builder(graph, {node.placement, node.origin, node.role, node.recompute});
    const Shape rows(graph.shape(logits).begin(), graph.shape(logits).end() - 1);
    const ValueId labels = builder.Reshape(source_of(node.inputs[1]), rows);
    const ValueId log_sum_exp = builder.Emit(ops::kLogSumExp({{std::ssize(rows)}}), {logits});
    builder.Reshape(builder.Emit(node.op, {logits, labels, log_sum_exp}),
                    graph.shape(node.outputs[0]));
    builder.last_node().outputs = node.outputs;
  });
  return true;
}

}  // namespace troupe
