// The gradient of a language model's logits takes their memory, and a product adds to its addend
// where that lies.

#include <algorithm>
#include <numeric>

#include "job/fusion/fusion.h"
#include "job/fusion/rewriter.h"
#include "job/ops/registry.h"

namespace troupe {

bool OverwriteSpareInputs(Graph& graph) {
  const auto spare_input_of = [](const Node& node) {
    const auto spare_input = DefinitionOf(node).spare_input;
    return spare_input != nullptr ? spare_input(node.op) : ops::OptionalInput();
  };
  const auto has_spare = [&](const Node& node) { return static_cast<bool>(spare_input_of(node)); };
  if (std::ranges::none_of(graph.nodes, has_spare)) return false;

  // All three are by value, and say what happens to its memory through any view.
  ValueIds owners(graph.values.size());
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
    const ops::OptionalInput spare_input = spare_input_of(node);
    if (!spare_input) continue;
    const ValueId spare = owners[node.inputs[spare_input.index]];
    const ValueId output = node.outputs[0];
    const auto is_spare = [&](ValueId input) { return owners[input] == spare; };
    // The next micro-batch fills the spare again, and waits for no reader of the output.
    const bool is_safe = !node.per_micro_batch ||
                         (stays[output] && graph.nodes[last_readers[output]].phase == node.phase);
    node.overwrites = stays[spare] && last_readers[spare] == index && is_safe &&
                      std::ranges::count_if(node.inputs, is_spare) == 1 &&
                      graph.values[spare].per_micro_batch == node.per_micro_batch &&
                      graph.type(spare).dtype == graph.type(output).dtype;
  }
  return true;
}

}  // namespace troupe
