// The logits of a language model are often its largest tensor, and their gradient is as large.

#include <numeric>

#include "job/fusion/fusion.h"
#include "job/fusion/rewriter.h"
#include "job/ops/registry.h"

namespace troupe {

void OverwriteSpareInputs(Graph& graph) {
  // All three are by value, and say what happens to its memory through any view.
  std::vector<ValueId> owners(graph.values.size());
  std::vector<int> last_readers(graph.values.size());
  // Registers protect memory from the actor that made it, so all else must be on that stream.
  std::vector<bool> stays(graph.values.size());
  std::iota(owners.begin(), owners.end(), 0);
  for (int index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const bool computes = DefinitionOf(node).is_ordinary() &&
                          DefinitionOf(node).storage != OpDefinition::Storage::kInPlace;
    for (const ValueId input : node.inputs) {
      last_readers[owners[input]] = index;
      if (!computes) stays[owners[input]] = false;
    }
    for (const ValueId output : node.outputs) {
      if (IsView(node)) owners[output] = owners[node.inputs[0]];
      last_readers[output] = index;
      stays[output] = computes;
    }
  }
  graph.ForEachResult([&](ValueId value) { stays[owners[value]] = false; });

  for (int index = 0; index < graph.nodes.size(); ++index) {
    Node& node = graph.nodes[index];
    const std::optional<int> spare_input = DefinitionOf(node).spare_input;
    if (!spare_input) continue;
    const ValueId spare = owners[node.inputs[*spare_input]];
    const ValueId output = node.outputs[0];
    node.overwrites = stays[spare] && last_readers[spare] == index && stays[output] &&
                      graph.nodes[last_readers[output]].phase == node.phase &&
                      graph.values[spare].per_micro_batch == node.per_micro_batch &&
                      graph.type(spare).dtype == graph.type(output).dtype;
  }
}

}  // namespace troupe
