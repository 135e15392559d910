#include "job/schedule/weight_gradients.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "job/ops/registry.h"
#include "job/schedule/phases.h"

namespace troupe {
namespace {

ValueId SpareOf(const Node& node) {
  return node.inputs[DefinitionOf(node).spare_input(node.op).index];
}

// By node: whether a later phase needs it for each micro-batch, or it is tied to its neighbours, as
// the products of a head that runs in chunks are.
std::vector<bool> FindPinned(const Graph& graph, const std::vector<int>& producers,
                             std::set<int>& sending_phases) {
  std::vector<bool> pinned(graph.nodes.size());
  for (int index = static_cast<int>(graph.nodes.size()) - 1; index >= 0; --index) {
    const Node& node = graph.nodes[index];
    if (!node.per_micro_batch) continue;
    if (node.chunked > 0 || node.role != Role::kBackward) pinned[index] = true;
    for (const ValueId input : node.inputs) {
      const int phase = graph.nodes[producers[input]].phase;
      if (pinned[index] || phase != node.phase) pinned[producers[input]] = true;
      if (IsTransfer(node.phase)) sending_phases.insert(phase);
    }
  }
  return pinned;
}

}  // namespace

ValueIds OwnersOf(const Graph& graph) {
  ValueIds owners(graph.values.size());
  std::iota(owners.begin(), owners.end(), 0);
  for (const Node& node : graph.nodes) {
    if (DefinitionOf(node).storage == OpDefinition::Storage::kView)
      owners[node.outputs[0]] = owners[node.inputs[0]];
  }
  return owners;
}

std::vector<bool> FindWeightGradients(const Graph& graph) {
  const std::vector<int> producers = Producers(graph);
  const ValueIds owners = OwnersOf(graph);
  std::set<int> phases;
  const std::vector<bool> pinned = FindPinned(graph, producers, phases);
  std::vector<bool> waits(graph.nodes.size());
  for (int index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const auto follows = [&](ValueId input) {
      return waits[producers[input]] && graph.nodes[producers[input]].phase == node.phase;
    };
    waits[index] = (node.per_micro_batch && !pinned[index] && DefinitionOf(node).flops) ||
                   std::ranges::any_of(node.inputs, follows);
    if (!waits[index] || !node.overwrites || !node.per_micro_batch) continue;
    // The uses of a tied weight add to one total in turn, which fixes their order.
    const ValueId spare = owners[SpareOf(node)];
    if (!graph.values[spare].per_micro_batch && !waits[producers[spare]]) phases.erase(node.phase);
  }
  for (int index = 0; index < graph.nodes.size(); ++index) {
    if (!phases.contains(graph.nodes[index].phase)) waits[index] = false;
  }
  return waits;
}

void KeepInputsOfWaiting(Graph& graph, const std::vector<bool>& waits) {
  const std::vector<int> producers = Producers(graph);
  const ValueIds owners = OwnersOf(graph);
  std::vector<bool> read_late(graph.values.size());
  for (int index = 0; index < graph.nodes.size(); ++index) {
    if (!waits[index]) continue;
    for (const ValueId input : graph.nodes[index].inputs) read_late[owners[input]] = true;
  }
  for (int index = 0; index < graph.nodes.size(); ++index) {
    Node& node = graph.nodes[index];
    if (!node.overwrites || !graph.values[node.outputs[0]].per_micro_batch) continue;
    const ValueId spare = owners[SpareOf(node)];
    node.overwrites =
        waits[index] ? waits[producers[spare]] : !read_late[spare] && !read_late[node.outputs[0]];
  }
}

}  // namespace troupe
