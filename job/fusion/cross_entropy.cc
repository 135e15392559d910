// A loss's gradient rarely depends on the loss itself. The forward kernels can then wait for the
// backward one, and all three share a pass over the logits.

#include <algorithm>
#include <iterator>
#include <numeric>
#include <optional>
#include <span>

#include "job/fusion/fusion.h"
#include "job/fusion/rewriter.h"
#include "job/kinds/losses.h"
#include "job/kinds/movement.h"
#include "job/kinds/reductions.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

struct Merge {
  int normalizer = 0;  // The positions of log_sum_exp, the loss and its gradient.
  int loss = 0;
  int gradient = 0;
  std::vector<bool> waits;  // By value: whether it is computed from the loss.
};

std::optional<Merge> FindMerge(const Graph& graph, int position, const std::vector<int>& uses) {
  const Node& gradient = graph.nodes[position];
  if (!gradient.Is(ops::kCrossEntropyBackward) || uses[gradient.inputs[3]] != 2)
    return std::nullopt;
  const std::span<const ValueId> operands = std::span(gradient.inputs).subspan(1);
  Merge merge{.loss = -1, .gradient = position};
  int index = position - 1;
  for (; index >= 0 && std::ranges::count(graph.nodes[index].outputs, operands[2]) == 0; --index) {
    const Node& node = graph.nodes[index];
    if (DefinitionOf(node).storage == OpDefinition::Storage::kInPlace) return std::nullopt;
    const bool is_loss = node.Is(ops::kCrossEntropySum, ops::kCrossEntropyTokens);
    if (is_loss && std::ranges::equal(node.inputs, operands)) merge.loss = index;
  }
  merge.normalizer = index;
  const Node& normalizer = graph.nodes[index];
  const int last_axis = static_cast<int>(graph.shape(operands[0]).size()) - 1;
  const auto splits_classes = [&](const Sbp& entry) { return entry.Splits(last_axis); };
  if (merge.loss < 0 || !normalizer.Is(ops::kLogSumExp) || normalizer.inputs[0] != operands[0] ||
      std::ranges::any_of(graph.layout(operands[0]).sbp, splits_classes) ||
      graph.nodes[merge.loss].per_micro_batch != gradient.per_micro_batch) {
    return std::nullopt;
  }
  merge.waits.resize(graph.values.size());
  for (index = merge.loss; index < position; ++index) {
    const Node& node = graph.nodes[index];
    if (index != merge.loss && !AnyMarked(node.inputs, merge.waits)) continue;
    for (const ValueId output : node.outputs) merge.waits[output] = true;
  }
  if (AnyMarked(gradient.inputs, merge.waits)) return std::nullopt;
  return merge;
}

// The merged node, and then the nodes that make the loss's old output of its losses by token.
std::vector<Node> MergedNodes(Graph& graph, const Node& loss, Node merged) {
  const ValueId logits = loss.inputs[0];
  const Shape& labels = graph.shape(loss.inputs[1]);
  const Value total = graph.values[loss.outputs[0]];
  merged.op = ops::kCrossEntropyAndGradient(merged.op.As<ops::CrossEntropy>());
  merged.inputs.pop_back();
  merged.label = graph.origins[loss.origin].name;
  if (loss.Is(ops::kCrossEntropyTokens)) {
    merged.outputs.push_back(loss.outputs[0]);
    return {std::move(merged)};
  }
  const auto value = [&](Shape shape, const Layout& layout) {
    return graph.AddValue(
        {total.name, {DType::kF32, std::move(shape)}, layout, total.per_micro_batch});
  };
  const auto node = [&](Op op, ValueId input, ValueId output) {
    Node added = loss;
    added.op = std::move(op);
    added.inputs = {input};
    added.outputs = {output};
    return added;
  };
  merged.outputs.push_back(value(labels, graph.layout(logits)));
  Shape axes(labels.size());
  std::iota(axes.begin(), axes.end(), 0);
  Node sum = node(ops::kSum({std::move(axes)}), merged.outputs[1],
                  value(Shape(labels.size(), 1), total.layout));
  Node scalar = node(ops::kReshape({total.type.shape}), sum.outputs[0], loss.outputs[0]);
  return {std::move(merged), std::move(sum), std::move(scalar)};
}

void Apply(Graph& graph, const Merge& merge) {
  std::vector<Node> early;
  std::vector<Node> late =
      MergedNodes(graph, graph.nodes[merge.loss], std::move(graph.nodes[merge.gradient]));
  for (int index = merge.normalizer + 1; index < merge.gradient; ++index) {
    Node& node = graph.nodes[index];
    if (index == merge.loss) continue;
    (AnyMarked(node.inputs, merge.waits) ? late : early).push_back(std::move(node));
  }
  early.push_back(std::move(late.front()));
  const auto at = [&](int position) { return graph.nodes.begin() + position; };
  // What reads the loss would cut the backward pass into two actors, so it waits as long as it can.
  const auto end = std::find_if(at(merge.gradient + 1), graph.nodes.end(), [&](const Node& node) {
    return node.role != Role::kBackward || AnyMarked(node.inputs, merge.waits);
  });
  // The merged nodes are at most as many as those that they replace.
  auto next = std::ranges::move(early, at(merge.normalizer)).out;
  next = std::move(at(merge.gradient + 1), end, next);
  graph.nodes.erase(std::move(late.begin() + 1, late.end(), next), end);
}

}  // namespace

bool MergeCrossEntropy(Graph& graph) {
  if (!HasAny(graph, ops::kCrossEntropyBackward)) return false;
  const std::vector<int> uses = UsesWithResults(graph);
  for (int position = 0; position < graph.nodes.size(); ++position) {
    const std::optional<Merge> merge = FindMerge(graph, position, uses);
    if (!merge) continue;
    Apply(graph, *merge);
    position = merge->normalizer;
  }
  return true;
}

}  // namespace troupe
