// A weight's gradient would otherwise be written for each micro-batch, and read again to be added.

#include <vector>

#include "job/fusion/fusion.h"
#include "job/fusion/rewriter.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/indexing.h"
#include "job/kinds/products.h"
#include "job/kinds/step.h"

namespace troupe {

bool AccumulateInProducts(Graph& graph) {
  if (graph.micro_batches == 1) return false;
  const std::vector<int> producers = Producers(graph);
  const std::vector<int> uses = UsesWithResults(graph);
  for (Node& total : graph.nodes) {
    if (!total.Is(ops::kAccumulate)) continue;
    // These share one memory: views, and a tied variable's terms, which are added in place.
    ValueIds terms = {total.inputs[0]};
    Node* first = nullptr;
    while (uses[terms.back()] == 1 && graph.values[terms.back()].per_micro_batch) {
      Node& node = graph.nodes[producers[terms.back()]];
      const bool adds = node.Is(ops::kMatmul, ops::kEmbeddingBackward);
      if (IsView(node) || (adds && node.overwrites)) {
        terms.push_back(IsView(node) ? node.inputs[0] : node.inputs.back());
        continue;
      }
      if (adds && !DefinitionOf(node).is_fused(node.op)) first = &node;
      break;
    }
    if (first == nullptr) continue;
    (first->Is(ops::kMatmul) ? first->op.Edit<ops::Matmul>().accumulates
                             : first->op.Edit<ops::Embedding>().accumulates) = true;
    for (const ValueId term : terms) graph.values[term].per_micro_batch = false;
    total.op = ops::kIdentity;
  }
  return true;
}

}  // namespace troupe
