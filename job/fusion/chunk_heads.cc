// The logits of a language model are often its largest tensor. One product makes them, and the loss
// and two more products use them up, all row by row. Side by side, these can take a chunk of rows
// at a time; see job/lower/lower_chunks.h.

#include <algorithm>
#include <set>
#include <vector>

#include "job/fusion/fusion.h"
#include "job/fusion/rewriter.h"
#include "job/kinds/head_chunks.h"
#include "job/kinds/losses.h"
#include "job/kinds/products.h"
#include "job/kinds/reductions.h"

namespace troupe {
namespace {

class HeadFinder {
 public:
  explicit HeadFinder(Graph& graph)
      : graph_(graph),
        producers_(Producers(graph)),
        uses_(UsesWithResults(graph)),
        changing_(ChangingValues(graph)) {}

  // The positions of the nodes that make and read the loss's logits and their gradient, in order.
  // None if any of them needs all rows at once, or could not run beside the loss.
  std::vector<int> Around(int position) {
    const Node& loss = graph_.nodes[position];
    const ValueId logits = loss.inputs[1];
    classes_ = graph_.shape(logits).back();
    rows_ = ElementCount(graph_.shape(loss.inputs[2]));
    if (HeadChunks(rows_, graph_.type(logits).bytes()) == 1) return {};
    std::vector<int> members = {position};
    for (ValueId value = logits;; value = graph_.nodes[members.back()].inputs[0]) {
      members.push_back(producers_[value]);
      const Node& maker = graph_.nodes[members.back()];
      if (uses_[value] != 1 || !HasRows(value) || graph_.shape(value).back() != classes_ ||
          maker.per_micro_batch != loss.per_micro_batch || maker.chunked > 0) {
        return {};
      }
      if (!IsView(maker)) break;
    }
    const Node& head = graph_.nodes[members.back()];
    if (!IsRowwiseProduct(head) || head.op.As<ops::Matmul>().addend ||
        AnyMarked(head.inputs, changing_)) {
      return {};
    }
    std::ranges::reverse(members);
    return AddReaders(position, members) ? members : std::vector<int>();
  }

 private:
  bool HasRows(ValueId value) const {
    const Shape& shape = graph_.shape(value);
    return shape.size() >= 2 && ElementCount(std::span(shape).first(shape.size() - 1)) == rows_;
  }

  bool IsRowwiseProduct(const Node& node) const {
    return node.Is(ops::kMatmul) && !node.op.As<ops::Matmul>().transpose_a &&
           node.outputs.size() == 1 && graph_.shape(node.inputs[1]).size() == 2 &&
           HasRows(node.inputs[0]) && HasRows(node.outputs[0]);
  }

  // As the gradient of the head's weight or of its bias does.
  bool SumsOverRows(const Node& node) const {
    const Shape& result = graph_.shape(node.outputs[0]);
    if (node.Is(ops::kSum)) return result.back() == classes_ && ElementCount(result) == classes_;
    if (!node.Is(ops::kMatmul)) return false;
    const auto& matmul = node.op.As<ops::Matmul>();
    const auto leading = [&](int input) {
      const Shape& shape = graph_.shape(node.inputs[input]);
      return std::span(shape).first(shape.size() - 1);
    };
    return matmul.transpose_a && !matmul.transpose_b && !matmul.has_epilogue() &&
           result.size() == 2 && HasRows(node.inputs[0]) &&
           std::ranges::equal(leading(0), leading(1));
  }

  bool AddReaders(int loss_position, std::vector<int>& members) const {
    const Node& loss = graph_.nodes[loss_position];
    std::set<ValueId> gradients = {loss.outputs[0]};
    const auto is_gradient = [&](ValueId input) { return gradients.contains(input); };
    const auto is_ready = [&](ValueId input) {
      return is_gradient(input) || (producers_[input] < loss_position && !changing_[input]);
    };
    int unseen = uses_[loss.outputs[0]];
    for (int index = loss_position + 1; index < graph_.nodes.size() && unseen > 0; ++index) {
      const Node& node = graph_.nodes[index];
      const auto read = std::ranges::count_if(node.inputs, is_gradient);
      if (read == 0) continue;
      if (read > 1 || !RunTogether(node, loss) || !std::ranges::all_of(node.inputs, is_ready))
        return false;
      if (IsView(node)) {
        const ValueId view = node.outputs[0];
        if (!HasRows(view)) return false;
        gradients.insert(view);
        unseen += uses_[view];
      } else if (IsRowwiseProduct(node) ? !is_gradient(node.inputs[0]) : !SumsOverRows(node)) {
        return false;
      }
      members.push_back(index);
      --unseen;
    }
    return unseen == 0;  // Otherwise the gradient is a result.
  }

  const Graph& graph_;
  const std::vector<int> producers_;
  const std::vector<int> uses_;
  const std::vector<bool> changing_;
  int64_t classes_ = 0;
  int64_t rows_ = 0;
};

}  // namespace

bool ChunkHeads(Graph& graph) {
  bool changed = false;
  for (int position = 0; position < graph.nodes.size(); ++position) {
    const Node& loss = graph.nodes[position];
    if (!loss.Is(ops::kCrossEntropyAndGradient) || loss.chunked > 0) continue;
    const std::vector<int> members = HeadFinder(graph).Around(position);
    if (members.empty()) continue;
    changed = true;
    int left = static_cast<int>(members.size());
    std::vector<Node> run;
    for (const int member : members) {
      graph.nodes[member].chunked = left--;
      graph.nodes[member].phase = loss.phase;
      graph.nodes[member].role = loss.role;
    }
    for (const int member : members) run.push_back(std::exchange(graph.nodes[member], {}));
    graph.nodes.insert(graph.nodes.begin() + position, run.begin(), run.end());
    std::erase_if(graph.nodes, [](const Node& node) { return !node.op; });
  }
  return changed;
}

}  // namespace troupe
