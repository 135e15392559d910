#include "job/passes/results.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "job/kinds/losses.h"
#include "job/kinds/movement.h"
#include "job/kinds/step.h"
#include "job/kinds/training.h"

namespace troupe {
namespace {

Layout OnAllRanks(const Graph& graph, Sbp entry) {
  return Canonical(Layout::Uniform(graph.all_ranks, entry), {});
}

// Any rank's share of some numbers can be its term of a sum over all ranks, with no communication.
ValueId AsTerm(Builder& builder, ValueId numbers) {
  const Layout terms = OnAllRanks(builder.graph(), Sbp::Partial());
  const Shape flat = {ElementCount(builder.shape(numbers))};
  return builder.Placed(builder.Reshape(builder.Reshard(numbers, terms, ""), flat), terms);
}

}  // namespace

Builder StepBuilder(Graph& graph, std::string_view name) {
  graph.origins.push_back({std::string(name), std::string(name)});
  return {graph,
          {.placement = graph.all_ranks,
           .origin = static_cast<int>(graph.origins.size()) - 1,
           .role = Role::kUpdate}};
}

bool IsCrossEntropy(const Node& node) {
  return node.Is(ops::kCrossEntropySum, ops::kCrossEntropyTokens);
}

void AddAccuracy(Graph& graph) {
  if (std::ranges::count_if(graph.nodes, IsCrossEntropy) != 1) return;
  const Node sum = *std::ranges::find_if(graph.nodes, IsCrossEntropy);
  const bool is_loss = graph.nodes[Producers(graph)[graph.metrics[0].value]].origin == sum.origin;
  Builder builder(graph, sum, Role::kForward);
  const auto count = [&](ops::Kind<ops::CrossEntropy> kind, ValueIds inputs) {
    return builder.Cast(builder.Emit(kind(sum.op.As<ops::CrossEntropy>()), std::move(inputs)),
                        DType::kF32);
  };
  const ValueId labels = count(ops::kCountLabels, {sum.inputs[1]});
  graph.metrics.push_back({"labels", labels});
  graph.metrics.push_back({"correct", count(ops::kCountCorrect, {sum.inputs[0], sum.inputs[1]})});
  if (is_loss) graph.metrics.push_back({std::string(kLossWeight), labels});
}

bool AddOutputs(Graph& graph) {
  if (graph.outputs.empty()) return false;
  const std::vector<int> producers = Producers(graph);
  for (NamedValue& output : graph.outputs) {
    Builder builder(graph, graph.nodes[producers[output.value]], Role::kForward);
    const Layout layout = WithoutPartial(graph.layout(output.value));
    const ValueId whole = builder.Reshard(output.value, layout,
                                          absl::StrCat("the output ", output.name, " is partial"));
    output.value = builder.Placed(builder.Emit(ops::kOutput, {whole}), layout);
  }
  return true;
}

void AddGradientNorms(Graph& graph) {
  // Gradients that are split along the same mesh axes share a kernel.
  std::vector<std::pair<Layout, std::vector<const Variable*>>> groups;
  for (const Variable& variable : graph.variables) {
    if (!variable.trained) continue;
    Layout layout = graph.layout(variable.gradient);
    std::ranges::replace_if(layout.sbp, &Sbp::is_split, Sbp::Partial());
    auto group = std::ranges::find(groups, layout, &decltype(groups)::value_type::first);
    if (group == groups.end()) group = groups.insert(group, {layout, {}});
    group->second.push_back(&variable);
  }
  Builder builder = StepBuilder(graph, "gradient norms");
  for (const auto& [layout, variables] : groups) {
    ValueIds gradients;
    gradients.reserve(variables.size());
    for (const Variable* variable : variables) gradients.push_back(variable->gradient);

    const ValueId norms =
        builder.Placed(builder.Emit(ops::kSquaredNorm, std::move(gradients)), layout);
    for (const Variable* variable : variables) {
      graph.metrics.push_back({absl::StrCat(kSquaredNormOf, variable->names[0]), norms});
    }
  }
}

ValueId AddSummary(Graph& graph) {
  Builder builder = StepBuilder(graph, "summary");
  const Layout terms = OnAllRanks(graph, Sbp::Partial());
  for (const auto& [name, kind] :
       {std::pair("faults", ops::kReadFault), std::pair("stops", ops::kReadStop)}) {
    graph.metrics.push_back({name, builder.Placed(builder.Emit(kind), terms)});
  }
  ValueIds parts;
  for (size_t index = 0; index < graph.metrics.size(); index += builder.shape(parts.back())[0]) {
    parts.push_back(AsTerm(builder, graph.metrics[index].value));
  }

  const ValueId joined =
      builder.Placed(builder.Emit(ops::kConcat({.axis = 0}), std::move(parts)), terms);
  const ValueId summary = builder.Reshard(joined, OnAllRanks(graph, Sbp::Broadcast()),
                                          "all ranks agree on the step's loss, norm and faults");
  builder.Emit(ops::kReport, {summary});
  return summary;
}

}  // namespace troupe
