#include "job/passes/expand.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "job/kinds/movement.h"
#include "job/ops/builder.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"

namespace troupe {

bool ExpandOps(Graph& graph) {
  if (std::ranges::none_of(graph.nodes,
                           [](const Node& node) { return DefinitionOf(node).expand != nullptr; }))
    return false;
  graph.DrainNodes([&](Node node) {
    if (!DefinitionOf(node).expand) return graph.nodes.push_back(std::move(node));
    const size_t first_new = graph.nodes.size();
    Builder builder(graph, node, node.role);
    const ValueIds results = DefinitionOf(node).expand(builder, node);
    for (size_t index = 0; index < results.size(); ++index) {
      builder.Emit(ops::kIdentity, {results[index]});
      builder.last_node().outputs = {node.outputs[index]};
      if (index == 0) builder.last_node().required_sbp = node.required_sbp;
    }
    for (Node& added : graph.nodes | std::views::drop(first_new)) {
      added.per_micro_batch = node.per_micro_batch;
      for (const ValueId output : added.outputs)
        graph.values[output].per_micro_batch = node.per_micro_batch;
    }
  });
  return true;
}

}  // namespace troupe
