#include "job/search/model_cost.h"

#include <algorithm>
#include <functional>
#include <set>

#include "job/kinds/step.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"
#include "job/passes/autograd.h"
#include "job/passes/import.h"
#include "job/passes/prune.h"

namespace troupe {
namespace {

void CountCrossingActivations(const Graph& graph, const std::vector<int>& last_reader,
                              std::vector<OpProfile>& profiles) {
  constexpr int kMostCounted = 16;
  constexpr int64_t kFarSmaller = 8;
  const std::vector<bool> from_data = DependsOn(graph, ops::kInput);
  const std::vector<bool> from_variables = DependsOn(graph, ops::kVariable);
  // By op, the sizes that start and stop crossing before it.
  std::vector<std::vector<int64_t>> changes(profiles.size() + 1);
  for (const Node& node : graph.nodes) {
    for (const ValueId output : node.outputs) {
      const int64_t bytes = graph.type(output).bytes();
      if (!from_data[output] || !from_variables[output] || last_reader[output] <= node.origin ||
          bytes == 0)
        continue;
      changes[node.origin + 1].push_back(bytes);
      changes[last_reader[output] + 1].push_back(-bytes);
    }
  }
  std::multiset<int64_t, std::greater<>> live;
  for (size_t op = 0; op < profiles.size(); ++op) {
    for (const int64_t bytes : changes[op]) {
      if (bytes > 0) live.insert(bytes);
      if (bytes < 0) live.erase(live.find(-bytes));
    }
    for (const int64_t bytes : live) {
      if (bytes < *live.begin() / kFarSmaller ||
          ++profiles[op].crossing_activations == kMostCounted)
        break;
    }
  }
}

}  // namespace

absl::StatusOr<Graph> BareGraph(JobFile file) {
  const auto clear = [](auto& list) {
    for (auto& entry : list) {
      entry.clear_placement();
      entry.clear_sbp();
    }
  };
  file.job.clear_placement();
  clear(*file.job.mutable_input());
  clear(*file.job.mutable_variable());
  clear(*file.job.mutable_op());
  const bool forward_only = file.job.train().loss().empty() && !file.job.output().empty();
  TROUPE_ASSIGN_OR_RETURN(Graph graph, Import(file, {.ranks = 1, .forward_only = forward_only}));
  DropCustomGradients(graph);
  Prune(graph);
  return graph;
}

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
      node.op.name(), DefinitionOf(node).flops ? DefinitionOf(node).flops(node.op, shapes) : 0,
      bytes);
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
  CountCrossingActivations(graph, last_reader, profiles);
  return profiles;
}

}  // namespace troupe
