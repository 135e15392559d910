#include "job/passes/prune.h"

#include <vector>

namespace troupe {

void Prune(Graph& graph) {
  std::vector<bool> needed(graph.values.size());
  graph.ForEachResult([&](ValueId value) { needed[value] = true; });
  for (const Variable& variable : graph.variables) needed[variable.value] = true;
  MarkAncestors(graph, needed);
  std::erase_if(graph.nodes, [&](const Node& node) { return !AnyMarked(node.outputs, needed); });
}

}  // namespace troupe
