// The optimiser has each new weight in a register, so it can write the BF16 copy for the next step
// too. The conversion is then needed only when something else may have changed either.

#include <map>
#include <ranges>

#include "job/chain.h"
#include "job/fusion/fusion.h"
#include "job/fusion/rewriter.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

constexpr int kUpdatedInput = 2;  // After the factors and the gradient.

bool OnlyNarrows(const Graph& graph, const Node& node) {
  if (!node.Is("chain") || graph.type(node.outputs[0]).dtype != DType::kBF16) return false;
  const std::vector<ChainStep> steps = StepsOf(node.op->name, node.attributes);
  return steps.size() == 1 && steps[0].function == ChainStep::Function::kIdentity;
}

}  // namespace

void UpdateNarrowCopies(Graph& graph) {
  std::map<ValueId, Node*> updates;  // By what they change. Under ZeRO that is only a shard.
  // A copy that is only padded, joined or transposed is soon freed, and so is better made anew.
  std::vector<bool> multiplied(graph.values.size());
  for (Node& node : std::views::reverse(graph.nodes)) {
    if (node.Is("sgd_update") || node.Is("adamw_update"))
      updates[node.inputs[kUpdatedInput]] = &node;
    if (!node.op->flops && !(IsView(node) && multiplied[node.outputs[0]])) continue;
    for (const ValueId input : node.inputs) multiplied[input] = true;
  }
  for (Node& node : graph.nodes) {
    if (!OnlyNarrows(graph, node) || !multiplied[node.outputs[0]]) continue;
    const auto found = updates.find(node.inputs[0]);
    if (found == updates.end()) continue;
    node.op = FindOp("narrow_copy");
    found->second->inputs.push_back(node.outputs[0]);
    found->second->outputs.push_back(graph.AddValue(graph.values[node.outputs[0]]));
  }
}

}  // namespace troupe
