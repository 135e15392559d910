#include "job/passes/prune.h"

#include <vector>

namespace troupe {

bool Prune(Graph& graph) {
  std::vector<bool> needed(graph.values.size());
  graph.ForEachResult([&](ValueId value) { needed[value] = true; });
  for (const Variable& variable : graph.variables) needed[variable.value] = true;
  MarkAncestors(graph, needed);
  const auto is_unneeded = [&](const Node& node) { return !AnyMarked(node.outputs, needed); };
  return std::erase_if(graph.nodes, is_unneeded) > 0;
}

}  // namespace troupe
