#include "job/search/model_cost.h"

#include <algorithm>

#include "job/ops/op_definition.h"
#include "job/ops/registry.h"

namespace troupe {

double NodeSeconds(const Graph& graph, const Node& node, const Hardware& hardware) {
  if (!DefinitionOf(node).sharding || DefinitionOf(node).storage == OpDefinition::Storage::kView)
    return 0;
  double bytes = 0;
  std::vector<Shape> shapes;
  for (const auto* values : {&node.inputs, &node.outputs}) {
    for (const ValueId value : *values) {
      bytes += static_cast<double>(graph.type(value).bytes());
      shapes.push_back(graph.shape(value));
    }
  }
  return hardware.KernelSeconds(
      DefinitionOf(node).flops ? DefinitionOf(node).flops(node.op, shapes) : 0, bytes);
}

std::vector<OpProfile> ProfileOps(const Graph& graph, int ops, const Hardware& hardware) {
  std::vector<int> last_reader(graph.values.size(), -1);
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) last_reader[input] = node.origin;
  }
  std::vector<OpProfile> profiles(ops);
  std::vector<int64_t> changes(ops + 1);
  for (const Node& node : graph.nodes) {
    if (node.origin >= ops) continue;
    profiles[node.origin].seconds += NodeSeconds(graph, node, hardware);
    const ValueId output = node.outputs[0];
    const int64_t bytes = graph.type(output).bytes();
    if (DefinitionOf(node).storage != OpDefinition::Storage::kView)
      profiles[node.origin].output_bytes += bytes;
    changes[node.origin + 1] += bytes;
    changes[std::max(node.origin, last_reader[output]) + 1] -= bytes;
  }
  int64_t crossing = 0;
  for (int op = 0; op < ops; ++op) {
    crossing += changes[op];
    profiles[op].crossing_bytes = crossing;
  }
  return profiles;
}

}  // namespace troupe
