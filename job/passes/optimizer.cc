#include "job/passes/optimizer.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "job/ops/builder.h"
#include "job/passes/results.h"

namespace troupe {
namespace {

struct Optimizer {
  std::string_view kind;
  double lr = 0;
  Attributes settings;
  std::vector<std::string_view> state;
};

Optimizer OptimizerOf(const proto::Train& train) {
  if (train.has_sgd()) {
    const proto::Sgd& sgd = train.sgd();
    Optimizer optimizer{"sgd_update",
                        sgd.lr(),
                        {{"momentum", sgd.momentum()}, {"weight_decay", sgd.weight_decay()}}};
    if (sgd.momentum() != 0) optimizer.state = {"velocity"};
    return optimizer;
  }
  const proto::AdamW& adamw = train.adamw();
  return {"adamw_update",
          adamw.lr(),
          {{"beta1", adamw.has_beta1() ? adamw.beta1() : 0.9},
           {"beta2", adamw.has_beta2() ? adamw.beta2() : 0.999},
           {"eps", adamw.has_eps() ? adamw.eps() : 1e-8},
           {"weight_decay", adamw.weight_decay()}},
          {"first_moment", "second_moment"}};
}

// The learning rate, clip factor and skip flag of this step, on all ranks.
ValueId AddFactors(Graph& graph, const proto::Train& train, const Optimizer& optimizer,
                   ValueId summary) {
  constexpr int64_t kFactors = 5;
  Builder builder = StepBuilder(graph, "optimizer");
  const Layout& everywhere = graph.layout(summary);
  const auto metrics = [&](std::string_view prefix) {
    const auto matches = [&](const NamedValue& metric) { return metric.name.starts_with(prefix); };
    const int64_t first = std::ranges::find_if(graph.metrics, matches) - graph.metrics.begin();
    const TensorType type = {DType::kF32, {std::ranges::count_if(graph.metrics, matches)}};
    const Attributes place = {{"axis", int64_t{0}}, {"start", first}};
    return builder.Placed(builder.Emit("slice", {summary}, {type}, place), everywhere);
  };
  const ValueId squared_norm =
      builder.Placed(builder.Reduce("sum", metrics(kSquaredNormOf), {0}), everywhere);
  const proto::Schedule& schedule = train.schedule();
  const Attributes settings = {
      {"lr", optimizer.lr},
      {"warmup_steps", schedule.warmup_steps()},
      {"decay", int64_t{schedule.decay()}},
      {"final_lr", schedule.final_lr()},
      {"decay_steps", schedule.decay_steps() != 0 ? schedule.decay_steps() : train.steps()},
      {"clip_norm", train.clip_norm()},
      {"beta1", optimizer.settings.Real("beta1")},
      {"beta2", optimizer.settings.Real("beta2")}};
  return builder.Placed(builder.Emit("update_factors", {squared_norm, metrics("faults")},
                                     {{DType::kF32, {kFactors}}}, settings),
                        everywhere);
}

void AddUpdate(Builder& builder, const Variable& variable, const proto::Variable& written,
               const Optimizer& optimizer, ValueId factors) {
  Graph& graph = builder.graph();
  const Layout& layout = graph.layout(variable.gradient);
  const TensorType& type = graph.type(variable.value);
  const ValueId shard = builder.Reshard(variable.value, layout, "");
  std::vector<ValueId> inputs = {factors, variable.gradient, shard};
  for (const std::string_view name : optimizer.state) {
    inputs.push_back(builder.Placed(builder.Emit("optimizer_state", {}, {type}), layout));
    graph.values[inputs.back()].name = absl::StrCat(variable.names[0], "/", name);
  }
  Attributes settings = optimizer.settings;
  settings.Set("lr_scale", written.has_lr_scale() ? written.lr_scale() : 1.0);
  if (written.has_weight_decay()) settings.Set("weight_decay", written.weight_decay());
  const ValueId updated = builder.Placed(
      builder.Emit(optimizer.kind, std::move(inputs),
                   std::vector<TensorType>(1 + optimizer.state.size(), type), std::move(settings)),
      layout);
  if (shard == variable.value) return;
  builder.Placed(builder.Map("reshard_into", {updated, variable.value}),
                 graph.layout(variable.value));
  builder.last_node().cause =
      absl::StrCat("ZeRO updates ", variable.names[0], " as ", ToString(layout.sbp));
}

}  // namespace

void AddUpdates(Graph& graph, const proto::Job& job, ValueId summary) {
  const Optimizer optimizer = OptimizerOf(job.train());
  const ValueId factors = AddFactors(graph, job.train(), optimizer, summary);
  const std::vector<int> producers = Producers(graph);
  std::map<const Placement*, ValueId> local_factors;
  for (const Variable& variable : graph.variables) {
    if (!variable.trained) continue;
    Builder builder(graph, graph.nodes[producers[variable.value]], Role::kUpdate);
    const Placement* placement = builder.context().placement;
    if (!local_factors.contains(placement)) {
      local_factors[placement] =
          builder.Reshard(factors, Layout::Uniform(placement, Sbp::Broadcast()), "");
    }
    AddUpdate(builder, variable, job.variable(variable.job_index), optimizer,
              local_factors[placement]);
  }
}

}  // namespace troupe
