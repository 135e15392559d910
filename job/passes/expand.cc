#include "job/passes/expand.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "job/graph/op_definition.h"
#include "job/ops/builder.h"

namespace troupe {

void ExpandOps(Graph& graph) {
  if (std::ranges::none_of(graph.nodes,
                           [](const Node& node) { return node.op->expand != nullptr; }))
    return;
  for (Node& node : graph.TakeNodes()) {
    if (!node.op->expand) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    const size_t first_new = graph.nodes.size();
    Builder builder(graph, node, node.role);
    const std::vector<ValueId> results = node.op->expand(builder, node);
    for (size_t index = 0; index < results.size(); ++index) {
      builder.Map("identity", {results[index]});
      builder.last_node().outputs = {node.outputs[index]};
    }
    for (Node& added : std::span(graph.nodes).subspan(first_new)) {
      added.per_micro_batch = node.per_micro_batch;
      for (const ValueId output : added.outputs)
        graph.values[output].per_micro_batch = node.per_micro_batch;
    }
  }
}

}  // namespace troupe
