#include "job/search/sequence_split.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "job/kinds/layers.h"
#include "job/kinds/step.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

// Sorts the axes of all activations into sets that the ops' sharding rules split together.
class SequenceAxes {
 public:
  SequenceAxes(const Graph& graph, bool needs_attention)
      : graph_(graph),
        from_data_(DependsOn(graph, ops::kInput)),
        parents_(graph.values.size() * kMaxAxes),
        is_sequence_(parents_.size()) {
    std::iota(parents_.begin(), parents_.end(), 0);
    std::vector<size_t> seeds;
    for (const Node& node : graph.nodes) {
      if (DefinitionOf(node).sharding) {
        JoinFactors(node);
      } else {
        JoinEqualShapes(node);
      }
      if (!node.Is(ops::kAttention)) continue;
      for (const int input : {0, 1, 2}) seeds.push_back(IndexOf(node.inputs[input], 2));
    }
    const bool from_inputs = seeds.empty() && !needs_attention;
    for (const Node& node : graph.nodes) {
      if (from_inputs && node.Is(ops::kInput)) seeds.push_back(IndexOf(node.outputs[0], 1));
    }
    for (const size_t seed : seeds) is_sequence_[Root(seed)] = true;
  }

  // An axis 0 counts only where the batch has been reshaped away, and never in an input.
  std::optional<int> Of(ValueId value, int first_axis = 0) {
    const Shape& shape = graph_.shape(value);
    for (int axis = first_axis; from_data_[value] && axis < shape.size(); ++axis) {
      if (shape[axis] > 1 && is_sequence_[Root(IndexOf(value, axis))]) return axis;
    }
    return std::nullopt;
  }

  // Whether a split of that input's sequence passes to the node's first output.
  bool Passes(const Node& node, size_t input) {
    const std::optional<int> from = Of(node.inputs[input]);
    const std::optional<int> to = Of(node.outputs[0]);
    if (!from || !to || !DefinitionOf(node).sharding) return false;
    return std::ranges::any_of(
        DefinitionOf(node).sharding(graph_, node).factors, [&](const Factor& factor) {
          return factor.axes[input] == from && factor.axes[node.inputs.size()] == to;
        });
  }

 private:
  static size_t IndexOf(ValueId value, int axis) {
    return static_cast<size_t>(value) * kMaxAxes + axis;
  }

  size_t Root(size_t index) {
    while (parents_[index] != index) index = parents_[index] = parents_[parents_[index]];
    return index;
  }

  void JoinFactors(const Node& node) {
    ValueIds operands = node.inputs;
    operands.insert(operands.end(), node.outputs.begin(), node.outputs.end());
    for (const Factor& factor : DefinitionOf(node).sharding(graph_, node).factors) {
      std::optional<size_t> first;
      for (size_t operand = 0; operand < operands.size(); ++operand) {
        const ValueId value = operands[operand];
        const int axis = factor.axes[operand];
        if (axis == Factor::kAbsent || !from_data_[value]) continue;
        if (!first) first = operand;
        if (graph_.shape(value)[axis] != graph_.shape(operands[*first])[factor.axes[*first]])
          continue;
        parents_[Root(IndexOf(value, axis))] = Root(IndexOf(operands[*first], factor.axes[*first]));
      }
    }
  }

  // A loop has no sharding rule, but its states keep their axes.
  void JoinEqualShapes(const Node& node) {
    for (const ValueId output : node.outputs) {
      const Shape& shape = graph_.shape(output);
      const auto input = std::ranges::find_if(node.inputs, [&](ValueId each) {
        return from_data_[each] && graph_.shape(each) == shape;
      });
      for (int axis = 0; input != node.inputs.end() && axis < shape.size(); ++axis)
        parents_[Root(IndexOf(output, axis))] = Root(IndexOf(*input, axis));
    }
  }

  const Graph& graph_;
  const std::vector<bool> from_data_;
  std::vector<size_t> parents_;
  std::vector<bool> is_sequence_;  // By root.
};

}  // namespace

AxisSplit SplitSequence(const Graph& graph) {
  SequenceAxes axes(graph, false);
  AxisSplit split;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const std::optional<int> axis = axes.Of(node.outputs[0], node.Is(ops::kInput) ? 1 : 0);
    const bool ends_op =
        index + 1 == graph.nodes.size() || graph.nodes[index + 1].origin != node.origin;
    bool passes = false;
    for (size_t input = 0; axis && input < node.inputs.size(); ++input)
      passes |= axes.Passes(node, input);
    if (axis && ends_op && !passes) split[node.outputs[0]] = Sbp::Split(*axis);
  }
  return split;
}

void SplitSequenceBetweenBlocks(const Graph& graph, int64_t least_length, const AxisSplit& fixed,
                                TensorSplit& chosen) {
  SequenceAxes axes(graph, true);
  std::vector<bool> is_split(graph.values.size());
  for (const ValueId sum : chosen.sums) {
    const std::optional<int> axis = axes.Of(sum, 1);
    if (!axis || graph.shape(sum)[*axis] < least_length) continue;
    chosen.split[sum] = Sbp::Split(*axis);
    is_split[sum] = true;
  }
  for (const Node& node : graph.nodes) {
    const ValueId output = node.outputs[0];
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      const ValueId input = node.inputs[index];
      if (!is_split[input]) continue;
      if (DefinitionOf(node).flops || !axes.Passes(node, index)) {
        chosen.split[input] = Sbp::Broadcast();
      } else if (!fixed.contains(output) && !chosen.split.contains(output)) {
        is_split[output] = true;
      }
    }
  }
}

}  // namespace troupe
