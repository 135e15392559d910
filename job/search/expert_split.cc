#include "job/search/expert_split.h"

#include <algorithm>
#include <map>
#include <set>

#include "job/kinds/elementwise.h"
#include "job/kinds/indexing.h"
#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "job/kinds/step.h"

namespace troupe {
namespace {

class ExpertSplitter {
 public:
  ExpertSplitter(const Graph& graph, int64_t ranks)
      : graph_(graph), ranks_(ranks), producers_(Producers(graph)), uses_(UseCounts(graph)) {}

  ExpertSplit Run() && {
    // A mixture is the routed products that share their ids.
    std::map<ValueId, std::vector<int>> mixtures;
    for (int index = 0; index < graph_.nodes.size(); ++index) {
      const Node& node = graph_.nodes[index];
      if (node.Is(ops::kRoutedMatmul) && CanSplit(node.inputs[1]))
        mixtures[node.inputs[2]].push_back(index);
    }
    for (const auto& [ids, products] : mixtures) SplitMixture(ids, products);
    return std::move(result_);
  }

 private:
  const Node& ProducerOf(ValueId value) const { return graph_.nodes[producers_[value]]; }
  bool CanSplit(ValueId table) const {
    return ProducerOf(table).Is(ops::kVariable) && graph_.shape(table)[0] >= ranks_;
  }

  void SplitMixture(ValueId ids, const std::vector<int>& products) {
    const int64_t experts = graph_.shape(graph_.nodes[products[0]].inputs[1])[0];
    // The values that come from the experts, up to those that feed the last of them.
    std::set<ValueId> routed;
    std::set<ValueId> inner;
    const auto is_routed = [&](ValueId value) { return routed.contains(value); };
    for (int index = products.front(); index <= products.back(); ++index) {
      const Node& node = graph_.nodes[index];
      const bool is_product = std::ranges::binary_search(products, index);
      if (is_product && !is_routed(node.inputs[0])) GatherBeforeRepeating(node.inputs[0]);
      if (is_product || IsBias(node, ids, experts) || std::ranges::any_of(node.inputs, is_routed))
        routed.insert(node.outputs.begin(), node.outputs.end());
    }
    for (int index = products.back(); index >= products.front(); --index) {
      const Node& node = graph_.nodes[index];
      const bool is_product = std::ranges::binary_search(products, index);
      const bool is_inner =
          std::ranges::any_of(node.outputs, [&](ValueId output) { return inner.contains(output); });
      if (!is_product && !is_inner) continue;
      result_.gathered_ops.push_back(node.origin);
      for (const ValueId input : node.inputs) {
        if (is_routed(input)) inner.insert(input);
      }
      if (is_product) result_.split[node.inputs[1]] = Sbp::Split(0);
      // The compiler finds that this all-reduce is not needed; see job/passes/own_rows.h.
      if (is_inner && (is_product || IsBias(node, ids, experts)))
        result_.split[node.outputs[0]] = Sbp::Broadcast();
      if (is_inner && IsBias(node, ids, experts)) result_.split[node.inputs[0]] = Sbp::Split(0);
    }
    WeighBeforeSumming(products.back(), ids, experts);
  }

  bool IsBias(const Node& node, ValueId ids, int64_t experts) const {
    return node.Is(ops::kEmbedding) && node.inputs[1] == ids && CanSplit(node.inputs[0]) &&
           graph_.shape(node.inputs[0])[0] == experts;
  }

  // A token is repeated for each of its experts, so it is gathered before that.
  void GatherBeforeRepeating(ValueId rows) {
    if (!ProducerOf(rows).Is(ops::kExpand)) return;
    result_.gathered_ops.push_back(ProducerOf(rows).origin);
    const ValueId tokens = ProducerOf(rows).inputs[0];
    if (!ProducerOf(tokens).Is(ops::kReshape) || uses_[tokens] > 1) return;
    result_.gathered_ops.push_back(ProducerOf(tokens).origin);
    result_.split[tokens] = Sbp::Broadcast();
  }

  // The experts' results stay partial sums while the router's weights multiply them, so that only
  // their sum for each token is sent.
  void WeighBeforeSumming(int last_product, ValueId ids, int64_t experts) {
    ValueId terms = graph_.nodes[last_product].outputs[0];
    for (size_t index = last_product + 1; index < graph_.nodes.size() && uses_[terms] == 1;
         ++index) {
      const Node& node = graph_.nodes[index];
      if (std::ranges::count(node.inputs, terms) == 0) continue;
      if (node.Is(ops::kMul)) result_.split[node.outputs[0]] = Sbp::Partial();
      if (!node.Is(ops::kAdd)) return;
      const Node& other = ProducerOf(node.inputs[node.inputs[0] == terms ? 1 : 0]);
      if (!IsBias(other, ids, experts)) return;
      result_.split[other.inputs[0]] = Sbp::Split(0);
      result_.gathered_ops.insert(result_.gathered_ops.end(), {other.origin, node.origin});
      terms = node.outputs[0];
    }
  }

  const Graph& graph_;
  const int64_t ranks_;
  const std::vector<int> producers_;
  const std::vector<int> uses_;
  ExpertSplit result_;
};

}  // namespace

ExpertSplit SplitExperts(const Graph& graph, int64_t ranks) {
  return ExpertSplitter(graph, ranks).Run();
}

}  // namespace troupe
