#include "job/passes/results.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace troupe {
namespace {

Layout OnAllRanks(const Graph& graph, Sbp entry) {
  return Canonical(Layout::Uniform(graph.all_ranks, entry), {});
}

// Any rank's share of a number can be its term of a sum over all ranks, with no communication.
ValueId AsTerm(Builder& builder, ValueId number) {
  const Layout terms = OnAllRanks(builder.graph(), Sbp::Partial());
  return builder.Placed(builder.Reshape(builder.Reshard(number, terms, ""), {1}), terms);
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
  return node.Is("cross_entropy_sum") || node.Is("cross_entropy_tokens");
}

void AddAccuracy(Graph& graph) {
  if (std::ranges::count_if(graph.nodes, IsCrossEntropy) != 1) return;
  const Node sum = *std::ranges::find_if(graph.nodes, IsCrossEntropy);
  const bool is_loss = graph.nodes[Producers(graph)[graph.metrics[0].value]].origin == sum.origin;
  Builder builder(graph, sum, Role::kForward);
  const auto count = [&](std::string_view kind, std::vector<ValueId> inputs) {
    return builder.Cast(builder.Emit(kind, std::move(inputs), {{DType::kI64}}, sum.attributes),
                        DType::kF32);
  };
  const ValueId labels = count("count_labels", {sum.inputs[1]});
  graph.metrics.push_back({"labels", labels});
  graph.metrics.push_back({"correct", count("count_correct", {sum.inputs[0], sum.inputs[1]})});
  if (is_loss) graph.metrics.push_back({"weight", labels});
}

void AddOutputs(Graph& graph) {
  const std::vector<int> producers = Producers(graph);
  for (NamedValue& output : graph.outputs) {
    Builder builder(graph, graph.nodes[producers[output.value]], Role::kForward);
    const Layout layout = WithoutPartial(graph.layout(output.value));
    const ValueId whole = builder.Reshard(output.value, layout,
                                          absl::StrCat("the output ", output.name, " is partial"));
    output.value = builder.Placed(builder.Map("output", {whole}), layout);
  }
}

void AddGradientNorm(Graph& graph) {
  // Gradients that are split along the same mesh axes share a kernel.
  std::vector<std::pair<Layout, std::vector<ValueId>>> groups;
  for (const Variable& variable : graph.variables) {
    if (!variable.trained) continue;
    Layout layout = graph.layout(variable.gradient);
    std::ranges::replace_if(layout.sbp, &Sbp::is_split, Sbp::Partial());
    auto group = std::ranges::find(groups, layout, &decltype(groups)::value_type::first);
    if (group == groups.end()) group = groups.insert(group, {std::move(layout), {}});
    group->second.push_back(variable.gradient);
  }
  Builder builder = StepBuilder(graph, "gradient norm");
  const Layout terms = OnAllRanks(graph, Sbp::Partial());
  ValueId total = builder.Placed(builder.Constant({DType::kF32, {1}}, 0), terms);
  for (auto& [layout, gradients] : groups) {
    const ValueId part =
        builder.Placed(builder.Emit("squared_norm", std::move(gradients), {{DType::kF32}}), layout);
    total = builder.Placed(builder.Binary("add", total, AsTerm(builder, part)), terms);
  }
  graph.metrics.push_back({"squared_norm", total});
}

ValueId AddSummary(Graph& graph) {
  Builder builder = StepBuilder(graph, "summary");
  const Layout terms = OnAllRanks(graph, Sbp::Partial());
  graph.metrics.push_back(
      {"faults", builder.Placed(builder.Emit("read_fault", {}, {{DType::kF32}}), terms)});
  std::vector<ValueId> parts;
  parts.reserve(graph.metrics.size());
  for (const NamedValue& metric : graph.metrics) parts.push_back(AsTerm(builder, metric.value));
  const TensorType type = {DType::kF32, {std::ssize(parts)}};
  const ValueId joined = builder.Placed(
      builder.Emit("concat", std::move(parts), {type}, {{"axis", int64_t{0}}}), terms);
  const ValueId summary = builder.Reshard(joined, OnAllRanks(graph, Sbp::Broadcast()),
                                          "all ranks agree on the step's loss, norm and faults");
  builder.Emit("report", {summary}, {});
  return summary;
}

}  // namespace troupe
