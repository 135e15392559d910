// The optimiser has each new weight in a register, so it can write the BF16 copy for the next step
// too. The conversion is then needed only when something else may have changed either.

#include <map>
#include <ranges>

#include "job/fusion/fusion.h"
#include "job/fusion/join_chains.h"
#include "job/fusion/rewriter.h"
#include "job/kinds/step.h"
#include "job/kinds/training.h"
#include "job/ops/registry.h"

namespace troupe {

bool UpdateBF16Copies(Graph& graph) {
  std::map<ValueId, Node*> updates;  // By what they change. Under ZeRO that is only a shard.
  // A copy that is only padded or transposed is soon freed, and so is better made anew.
  std::vector<bool> multiplied(graph.values.size());
  for (Node& node : std::views::reverse(graph.nodes)) {
    if (node.Is(ops::kSgdUpdate, ops::kAdamWUpdate))
      updates[node.inputs[ops::kUpdatedInput]] = &node;
    const bool passes_on = (IsView(node) || node.Is(ops::kReshard)) && multiplied[node.outputs[0]];
    if (!DefinitionOf(node).flops && !passes_on) continue;
    for (const ValueId input : node.inputs) multiplied[input] = true;
  }
  for (Node& node : graph.nodes) {
    if (!OnlyConvertsToBF16(graph, node) || !multiplied[node.outputs[0]]) continue;
    const auto found = updates.find(node.inputs[0]);
    if (found == updates.end()) continue;
    node.op = ops::kBF16Copy;
    Node& update = *found->second;
    update.inputs.push_back(node.outputs[0]);
    const ops::OptionalOutput copy =
        update.AddOutput(graph.AddValue(graph.values[node.outputs[0]]));
    if (update.Is(ops::kSgdUpdate)) {
      update.op.Edit<ops::Sgd>().bf16_copy = copy;
    } else {
      update.op.Edit<ops::AdamW>().bf16_copy = copy;
    }
  }
  return true;
}

}  // namespace troupe
