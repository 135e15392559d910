// A bias's gradient is a sum of columns, of a tensor that some kernel has just had in its
// registers.

#include <algorithm>
#include <vector>

#include "job/fusion/fusion.h"
#include "job/fusion/join_chains.h"
#include "job/fusion/rewriter.h"
#include "job/kinds/chain.h"
#include "job/kinds/layers.h"
#include "job/kinds/reductions.h"

namespace troupe {
namespace {

bool SumsColumns(const Graph& graph, const Node& node) {
  if (!node.Is(ops::kSum) || !IsFloat(graph.type(node.inputs[0]).dtype)) return false;
  const Shape& axes = node.op.As<ops::Reduce>().axes;
  return !axes.empty() && axes.back() + 1 == std::ssize(axes) &&
         axes.size() + 1 == graph.shape(node.inputs[0]).size();
}

// Each gives `producer` the output of `reader`, if it can write that too.

bool JoinToNorm(const Graph& graph, const Node& reader, Node& producer) {
  if (reader.inputs[0] != producer.outputs[0]) return false;
  const auto output =
      SumsColumns(graph, reader) ? &ops::NormBackward::column_sums : &ops::NormBackward::bf16_copy;
  if (producer.op.As<ops::NormBackward>().*output) return false;
  producer.op.Edit<ops::NormBackward>().*output = producer.AddOutput(reader.outputs[0]);
  return true;
}

bool JoinToChain(const Node& sum, Node& producer) {
  ops::Chain chain = AsChain(producer.op);
  const auto step = std::ranges::find_if(chain.steps, [&](const ChainStep& each) {
    return each.output && producer.outputs[each.output.index] == sum.inputs[0];
  });
  if (step == chain.steps.end() || step->sums ||
      std::ranges::count_if(chain.steps, &ChainStep::sums) == kMostChainSums) {
    return false;
  }
  const auto later_sums = std::ranges::count_if(step, chain.steps.end(), &ChainStep::sums);
  step->sums = true;
  producer.outputs.insert(producer.outputs.end() - later_sums, sum.outputs[0]);
  producer.op = ops::kChain(std::move(chain));
  return true;
}

}  // namespace

bool FuseColumnSums(Graph& graph) {
  const std::vector<int> producers = Producers(graph);
  for (Node& node : graph.nodes) {
    const bool sums = SumsColumns(graph, node);
    if (!sums && !(OnlyConvertsToBF16(graph, node) && node.outputs.size() == 1)) continue;
    Node& producer = graph.nodes[producers[node.inputs[0]]];
    if (!producer.op || !RunTogether(producer, node)) continue;
    const bool joined = producer.Is(ops::kLayerNormBackward, ops::kRmsNormBackward)
                            ? JoinToNorm(graph, node, producer)
                            : sums && IsChainable(graph, producer) && JoinToChain(node, producer);
    if (joined) node = {};
  }
  return std::erase_if(graph.nodes, [](const Node& node) { return !node.op; }) > 0;
}

}  // namespace troupe
