#include "job/fusion/join_chains.h"

#include <algorithm>
#include <utility>

#include "job/kinds/chain.h"

namespace troupe {
namespace {

// A chain holds a BOOL as 0 or 1, so casting one to floats is only a matter of how it is stored.
bool CastsBoolToFloat(const Graph& graph, const Node& node) {
  return node.Is(ops::kCast) && graph.type(node.inputs[0]).dtype == DType::kBool &&
         IsFloat(graph.type(node.outputs[0]).dtype);
}

// Collects the steps of several nodes, and connects each argument to where its value now is.
class ChainBuilder {
 public:
  explicit ChainBuilder(const Graph& graph) : graph_(graph) {}

  // False if both this node and an earlier one have a dropout.
  bool Append(const Node& node) {
    ops::Chain part = AsChain(CastsBoolToFloat(graph_, node) ? ConvertingChain() : node.op);
    if (part.dropout && chain.dropout) return false;
    if (part.dropout) chain.dropout = part.dropout;
    const auto first = static_cast<int>(chain.steps.size());
    for (ChainStep& step : part.steps) {
      const bool jumps = FindScalarFunction(step.function)->jumps;
      for (ChainArgument& argument : step.arguments) {
        argument = argument.is_step ? FromStep(first + argument.index)
                                    : Find(node.inputs[argument.index], jumps);
      }
      results.push_back(step.output ? node.outputs[step.output.index] : kNoValue);
      chain.steps.push_back(std::move(step));
    }
    return true;
  }

  ops::Chain chain;
  ValueIds inputs;
  ValueIds results;  // Of each step, or kNoValue for one that was not stored.

 private:
  ChainArgument Find(ValueId value, bool reader_jumps) {
    if (const auto result = std::ranges::find(results, value); result != results.end()) {
      const auto step = static_cast<int>(result - results.begin());
      if (reader_jumps && graph_.type(value).dtype == DType::kBF16) chain.steps[step].rounds = true;
      return FromStep(step);
    }
    const auto input = static_cast<int>(std::ranges::find(inputs, value) - inputs.begin());
    if (input == inputs.size()) inputs.push_back(value);
    return FromInput(input);
  }

  const Graph& graph_;
};

}  // namespace

bool IsChainable(const Graph& graph, const Node& node) {
  if (node.Is(ops::kChain) || CastsBoolToFloat(graph, node)) return true;
  return !node.Is(ops::kIdentity) && FindScalarFunction(node.op.kind()) != nullptr &&
         !IsInteger(graph.type(node.inputs.back()).dtype);
}

bool OnlyConvertsToBF16(const Graph& graph, const Node& node) {
  if (!node.Is(ops::kChain) || graph.type(node.outputs[0]).dtype != DType::kBF16) return false;
  const std::vector<ChainStep>& steps = node.op.As<ops::Chain>().steps;
  return steps.size() == 1 && steps[0].function == ops::kIdentity;
}

std::optional<Node> JoinChains(const Graph& graph, const Node& earlier, const Node& later,
                               std::vector<int>& uses) {
  ChainBuilder builder(graph);
  if (!builder.Append(earlier) || !builder.Append(later) ||
      builder.chain.steps.size() > kMostChainSteps || builder.inputs.size() > kMostChainInputs ||
      !AssignSlots(builder.chain)) {
    return std::nullopt;
  }
  for (const ValueId input : earlier.inputs) --uses[input];
  for (const ValueId input : later.inputs) --uses[input];
  for (const ValueId input : builder.inputs) ++uses[input];

  Node joined = earlier;
  joined.inputs = std::move(builder.inputs);
  joined.outputs.clear();
  for (size_t step = 0; step < builder.results.size(); ++step) {
    const ValueId result = builder.results[step];
    const bool is_last = step + 1 == builder.results.size();
    const bool stored = result != kNoValue && (uses[result] > 0 || is_last);
    builder.chain.steps[step].output = stored ? joined.AddOutput(result) : ops::OptionalOutput();
  }
  joined.op = ops::kChain(std::move(builder.chain));
  return joined;
}

}  // namespace troupe
