// Walks the nodes in order, and lets each take in the node that made one of its inputs. The earlier
// node's work then moves down to the later one's place, which is sound if nothing in between needs
// its results or changes its inputs.

#include <algorithm>

#include "job/fusion/fusion.h"
#include "job/fusion/join_chains.h"
#include "job/fusion/rewriter.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/images.h"
#include "job/kinds/indexing.h"
#include "job/kinds/layers.h"
#include "job/kinds/products.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

// Work that moves keeps its inputs alive, so it moves past at most this many nodes.
constexpr int kReach = 8;
// Work that moves up passes the products that read its sibling, with their views and reductions.
constexpr int kReachBack = 24;

class NeighbourFuser {
 public:
  explicit NeighbourFuser(Graph& graph)
      : graph_(graph),
        producers_(Producers(graph)),
        read_(graph.values.size()),
        changing_(ChangingValues(graph)) {}

  void Run() {
    SkipIdentities();
    uses_ = UsesWithResults(graph_);
    for (position_ = 0; position_ < graph_.nodes.size(); ++position_) {
      Node& node = graph_.nodes[position_];
      if (!node.op) continue;
      if (node.Is(ops::kLayerNorm, ops::kRmsNorm)) {
        AddBeforeNorm(node);
      } else if (IsChainable(graph_, node)) {
        FuseElementwise(node);
      }
      for (const ValueId input : node.inputs) read_[input] = true;
    }
    std::erase_if(graph_.nodes, [](const Node& node) { return !node.op; });
  }

 private:
  bool Alike(ValueId a, ValueId b) const { return troupe::Alike(graph_, a, b); }
  DType TypeOf(ValueId value) const { return graph_.type(value).dtype; }

  // Views that change nothing would keep their neighbours apart.
  void SkipIdentities() {
    const auto changes_nothing = [&](const Node& node) {
      return IsView(node) && Alike(node.inputs[0], node.outputs[0]);
    };
    for (Node& node : graph_.nodes) {
      if (!DefinitionOf(node).is_ordinary()) continue;
      for (ValueId& input : node.inputs) {
        const Node& producer = graph_.nodes[producers_[input]];
        if (changes_nothing(producer)) input = producer.inputs[0];
      }
    }
    const std::vector<int> uses = UsesWithResults(graph_);
    for (Node& node : graph_.nodes) {
      if (changes_nothing(node) && uses[node.outputs[0]] == 0) node = {};
    }
  }

  // The node that made `value`, if it can move down to the current one.
  Node* Movable(ValueId value) {
    const int position = producers_[value];
    Node& earlier = graph_.nodes[position];
    const bool moves = position_ - position <= kReach &&
                       RunTogether(earlier, graph_.nodes[position_]) &&
                       !AnyMarked(earlier.outputs, read_) && !AnyMarked(earlier.inputs, changing_);
    return moves ? &earlier : nullptr;
  }

  // Puts `fused` at `position`, in place of both `earlier` and the current node.
  void Replace(Node& earlier, Node fused, int position) {
    Node& later = graph_.nodes[position_];
    fused.label = absl::StrCat(graph_.NameOf(earlier), " + ", graph_.NameOf(later));
    earlier = {};
    later = {};
    for (const ValueId output : fused.outputs) producers_[output] = position;
    graph_.nodes[position] = std::move(fused);
  }

  void FuseElementwise(const Node& node) {
    const auto through_any_input = [&](auto fuse) {
      for (size_t index = 0; index < node.inputs.size(); ++index) {
        if (!Alike(node.inputs[index], node.outputs[0])) continue;
        if ((this->*fuse)(node, node.inputs[index], node.inputs[node.inputs.size() - 1 - index])) {
          return true;
        }
      }
      return false;
    };
    if (through_any_input(&NeighbourFuser::EndProduct)) return;
    if (through_any_input(&NeighbourFuser::EndBatchNorm)) return;
    if (through_any_input(&NeighbourFuser::EndNormGradient)) return;
    if (through_any_input(&NeighbourFuser::AddInProduct)) return;
    while (TakeInChain()) {
    }
    JoinEarlierChain();
  }

  // Each of these four tries to join `node` to the producer of its input `value`. `other` is its
  // other input, if it has two.

  bool EndProduct(const Node& node, ValueId value, ValueId other) {
    Node* product = Movable(value);
    const ValueId output = node.outputs[0];
    if (product == nullptr || !product->Is(ops::kMatmul) ||
        product->op.As<ops::Matmul>().activation || product->op.As<ops::Matmul>().addend ||
        TypeOf(value) != TypeOf(output)) {
      return false;
    }
    Node fused = *product;
    fused.outputs = {output};
    if (node.Is(ops::kAdd)) {
      const bool is_bias = graph_.shape(other) == Shape{graph_.shape(value).back()};
      if (!is_bias || fused.op.As<ops::Matmul>().bias || uses_[value] > 1) return false;
      fused.op.Edit<ops::Matmul>().bias = fused.AddInput(other);
    } else if (node.Is(ops::kRelu, ops::kTanhGelu)) {
      auto& matmul = fused.op.Edit<ops::Matmul>();
      matmul.activation = node.op.kind();
      if (--uses_[value] > 0) matmul.preactivation = fused.AddOutput(value);
    } else {
      return false;
    }
    Replace(*product, std::move(fused), position_);
    return true;
  }

  bool EndBatchNorm(const Node& node, ValueId value, ValueId other) {
    Node* norm = Movable(value);
    const ValueId output = node.outputs[0];
    if (norm == nullptr || !norm->Is(ops::kBatchNormApply) ||
        norm->op.As<ops::BatchNormApply>().relu || uses_[value] > 1 ||
        TypeOf(output) != TypeOf(value)) {
      return false;
    }
    Node fused = *norm;
    fused.outputs = {output};
    if (node.Is(ops::kRelu)) {
      fused.op.Edit<ops::BatchNormApply>().relu = true;
    } else if (node.Is(ops::kAdd) && !fused.op.As<ops::BatchNormApply>().addend &&
               Alike(other, value) && TypeOf(other) == TypeOf(value)) {
      fused.op.Edit<ops::BatchNormApply>().addend = fused.AddInput(other);
    } else {
      return false;
    }
    Replace(*norm, std::move(fused), position_);
    return true;
  }

  // Here the sum moves up instead, because the gradients of the norm's weights are read at once.
  bool EndNormGradient(const Node& node, ValueId value, ValueId other) {
    const int position = producers_[value];
    Node& norm = graph_.nodes[position];
    if (!node.Is(ops::kAdd) || !norm.Is(ops::kLayerNormBackward, ops::kRmsNormBackward) ||
        value != norm.outputs[0] || norm.op.As<ops::NormBackward>().addend || uses_[value] > 1 ||
        producers_[other] >= position || changing_[other] || !Alike(other, value) ||
        !RunTogether(norm, node)) {
      return false;
    }
    Node fused = norm;
    fused.op.Edit<ops::NormBackward>().addend = fused.AddInput(other);
    fused.outputs[0] = node.outputs[0];
    read_[other] = true;
    Replace(norm, std::move(fused), position);
    return true;
  }

  // So does this sum. Nothing else reads `other`, so the product can add to it where it lies.
  bool AddInProduct(const Node& node, ValueId value, ValueId other) {
    const int position = producers_[value];
    Node& product = graph_.nodes[position];
    const Node& source = graph_.nodes[producers_[other]];
    if (!node.Is(ops::kAdd) || !product.Is(ops::kMatmul, ops::kEmbeddingBackward) ||
        product.inputs.size() > 2 || DefinitionOf(product).is_fused(product.op) ||
        uses_[value] > 1 || uses_[other] > 1 || producers_[other] >= position ||
        !DefinitionOf(source).is_ordinary() || changing_[other] || !Alike(other, value) ||
        TypeOf(other) != TypeOf(value) || TypeOf(node.outputs[0]) != TypeOf(value) ||
        !RunTogether(product, node) || !RunTogether(source, node)) {
      return false;
    }
    Node fused = product;
    (fused.Is(ops::kMatmul) ? fused.op.Edit<ops::Matmul>().addend
                            : fused.op.Edit<ops::Embedding>().addend) = fused.AddInput(other);
    fused.outputs = node.outputs;
    read_[other] = true;
    Replace(product, std::move(fused), position);
    return true;
  }

  // Moves the current node up into an elementwise node that reads or makes one of its inputs, as
  // the two gradients of a product of tensors do. That input is then read once.
  void JoinEarlierChain() {
    const Node& node = graph_.nodes[position_];
    if (AnyMarked(node.inputs, changing_) || ElementCount(graph_.shape(node.outputs[0])) <= 1)
      return;
    int first = std::max(position_ - kReachBack, 0);
    for (const ValueId input : node.inputs) first = std::max(first, producers_[input]);
    for (int position = position_ - 1; position >= first; --position) {
      Node& earlier = graph_.nodes[position];
      const auto is_shared = [&](ValueId input) {
        return (producers_[input] == position || std::ranges::count(earlier.inputs, input) > 0) &&
               Alike(input, node.outputs[0]);
      };
      if (std::ranges::none_of(node.inputs, is_shared) || !IsChainable(graph_, earlier) ||
          !RunTogether(earlier, node) || !Alike(earlier.outputs[0], node.outputs[0])) {
        continue;
      }
      std::optional<Node> joined = JoinChains(graph_, earlier, node, uses_);
      if (!joined) continue;
      for (const ValueId input : joined->inputs) read_[input] = true;
      return Replace(earlier, *std::move(joined), position);
    }
  }

  // Joins the current node to one elementwise node that made an input of it. Doing so for each
  // input in turn gathers the branches of an expression.
  bool TakeInChain() {
    const Node& node = graph_.nodes[position_];
    for (const ValueId input : node.inputs) {
      Node* earlier = Alike(input, node.outputs[0]) ? Movable(input) : nullptr;
      if (earlier == nullptr || !IsChainable(graph_, *earlier)) continue;
      if (std::optional<Node> joined = JoinChains(graph_, *earlier, node, uses_)) {
        Replace(*earlier, *std::move(joined), position_);
        return true;
      }
    }
    return false;
  }

  void AddBeforeNorm(const Node& norm) {
    const ValueId sum = norm.inputs[0];
    Node* add = Movable(sum);
    if (add == nullptr || !add->Is(ops::kAdd) || !Alike(add->inputs[0], sum) ||
        !Alike(add->inputs[1], sum) || std::ranges::count(norm.inputs, sum) > 1) {
      return;
    }
    Node fused = norm;
    fused.inputs[0] = add->inputs[0];
    auto& attributes = fused.op.Edit<ops::Norm>();
    attributes.addend = fused.AddInput(add->inputs[1]);
    attributes.sum = fused.AddOutput(sum);
    Replace(*add, std::move(fused), position_);
  }

  Graph& graph_;
  std::vector<int> producers_;
  std::vector<int> uses_;
  std::vector<bool> read_;      // By a node before the current one.
  std::vector<bool> changing_;  // In place, during the step.
  int position_ = 0;
};

}  // namespace

bool FuseNeighbours(Graph& graph) {
  NeighbourFuser(graph).Run();
  return true;
}

}  // namespace troupe
