// Tensor cores need rows that are a multiple of 16 bytes long, which 50,257 logits are not. So the
// head's product gets a weight padded with zeros, the loss ignores the extra classes and gives them
// no gradient, and the weight's gradient is cut back. The variable itself keeps its shape.

#include <algorithm>
#include <map>

#include "job/fusion/fusion.h"
#include "job/fusion/rewriter.h"
#include "job/kinds/losses.h"
#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

constexpr int64_t kAlignedClasses = 8;
constexpr int64_t kPaddedClasses = 64;
constexpr int64_t kFewestClasses = 1000;  // Below this the padding costs more than it saves.

class ClassPadder {
 public:
  explicit ClassPadder(Graph& graph) : graph_(graph), rewriter_(graph) {}

  void Run() {
    const std::vector<int> uses = UsesWithResults(graph_);
    const std::vector<int> producers = Producers(graph_);
    grows_.resize(graph_.values.size());
    for (const Node& node : graph_.nodes) {
      if (node.Is(ops::kCrossEntropyAndGradient)) Consider(node, uses, producers);
    }
    if (std::ranges::count(grows_, true) == 0) return;
    rewriter_.Run([&](Node node) {
      if (node.Is(ops::kMatmul)) return RewriteProduct(std::move(node));
      if (node.Is(ops::kCrossEntropyAndGradient) && grows_[node.outputs[0]]) {
        node.op.Edit<ops::CrossEntropy>().classes = graph_.shape(node.outputs[0]).back();
      }
      if (!node.outputs.empty() && grows_[node.outputs[0]]) {
        Grow(node.outputs[0]);
        Resize(graph_, node);
      }
      rewriter_.Append(std::move(node));
    });
  }

 private:
  bool KeepsRows(const Node& node) const {
    return IsView(node) && !graph_.shape(node.inputs[0]).empty() &&
           !graph_.shape(node.outputs[0]).empty() &&
           graph_.shape(node.inputs[0]).back() == graph_.shape(node.outputs[0]).back();
  }

  // Marks the logits and their gradient, if only products make and read them.
  void Consider(const Node& loss, const std::vector<int>& uses, const std::vector<int>& producers) {
    const int64_t classes = graph_.shape(loss.inputs[1]).back();
    if (classes < kFewestClasses || classes % kAlignedClasses == 0) return;
    ValueIds values = {loss.inputs[1]};
    while (uses[values.back()] == 1 && KeepsRows(graph_.nodes[producers[values.back()]])) {
      values.push_back(graph_.nodes[producers[values.back()]].inputs[0]);
    }
    if (uses[values.back()] != 1 || !graph_.nodes[producers[values.back()]].Is(ops::kMatmul))
      return;

    values.push_back(loss.outputs[0]);
    int unseen = uses[loss.outputs[0]];
    for (int index = producers[loss.outputs[0]] + 1; index < graph_.nodes.size(); ++index) {
      const Node& node = graph_.nodes[index];
      const auto read = std::ranges::count_if(
          node.inputs, [&](ValueId input) { return std::ranges::count(values, input) > 0; });
      if (read == 0) continue;
      if (read > 1 || (!node.Is(ops::kMatmul) && !KeepsRows(node))) return;
      --unseen;
      if (node.Is(ops::kMatmul)) continue;
      values.push_back(node.outputs[0]);
      unseen += uses[node.outputs[0]];
    }
    if (unseen > 0) return;  // One of them is a result.
    for (const ValueId value : values) grows_[value] = true;
  }

  void Grow(ValueId value) {
    int64_t& classes = graph_.values[value].type.shape.back();
    classes = RoundUp(classes, kPaddedClasses);
  }

  // `axis` counts from the end.
  ValueId NewPadded(ValueId like, int64_t axis) {
    Shape shape = graph_.shape(like);
    shape.end()[axis] = RoundUp(shape.end()[axis], kPaddedClasses);
    return rewriter_.NewValue(like, std::move(shape));
  }

  int64_t SizeOf(ValueId value, int64_t axis) const { return graph_.shape(value).end()[axis]; }
  int64_t FromFront(ValueId value, int64_t axis) const {
    return std::ssize(graph_.shape(value)) + axis;
  }

  void PadInput(Node& node, int input, int64_t axis) {
    const ValueId value = node.inputs[input];
    const auto [entry, added] = padded_.insert({{value, axis}, kNoValue});
    if (added) {
      entry->second = NewPadded(value, axis);
      const int64_t added_classes = SizeOf(entry->second, axis) - SizeOf(value, axis);
      rewriter_.Define(entry->second, node,
                       ops::kPad({.axis = FromFront(value, axis), .after = added_classes}),
                       {value});
    }
    node.inputs[input] = entry->second;
  }

  void RewriteProduct(Node node) {
    const bool transpose_a = node.op.As<ops::Matmul>().transpose_a;
    const bool transpose_b = node.op.As<ops::Matmul>().transpose_b;
    const ValueId output = node.outputs[0];
    const bool in_a = Grows(node.inputs[0]);
    const bool in_b = Grows(node.inputs[1]);
    if (Grows(output)) {
      PadInput(node, 1, transpose_b ? -2 : -1);
      Grow(output);
    } else if (in_a && !transpose_a) {
      PadInput(node, 1, transpose_b ? -1 : -2);
    } else if (in_b && transpose_b) {
      PadInput(node, 0, transpose_a ? -2 : -1);
    } else if (in_a || in_b) {
      const int64_t axis = in_a ? -2 : -1;
      node.outputs[0] = NewPadded(output, axis);
      rewriter_.Append(node);
      return rewriter_.Define(
          output, node,
          ops::kSlice({.axis = FromFront(output, axis), .size = SizeOf(output, axis)}),
          {node.outputs[0]});
    }
    rewriter_.Append(std::move(node));
  }

  bool Grows(ValueId value) const { return value < grows_.size() && grows_[value]; }

  Graph& graph_;
  Rewriter rewriter_;
  std::vector<bool> grows_;  // By value: whether its last axis is the classes, and is padded.
  std::map<std::pair<ValueId, int64_t>, ValueId> padded_;
};

}  // namespace

bool PadClasses(Graph& graph) {
  if (!HasAny(graph, ops::kCrossEntropyAndGradient)) return false;
  ClassPadder(graph).Run();
  return true;
}

}  // namespace troupe
