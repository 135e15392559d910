#include "job/passes/optimizer.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "job/kinds/reductions.h"
#include "job/kinds/step.h"
#include "job/kinds/training.h"
#include "job/ops/builder.h"
#include "job/passes/results.h"

namespace troupe {
namespace {

struct Optimizer {
  Op update;
  double lr = 0;
  std::vector<std::string_view> state;
};

Optimizer OptimizerOf(const proto::Train& train) {
  if (train.has_sgd()) {
    const proto::Sgd& sgd = train.sgd();
    ops::Sgd update = {sgd.momentum(), sgd.weight_decay()};
    if (sgd.momentum() == 0) return {ops::kSgdUpdate(update), sgd.lr()};
    update.velocity = {1};
    return {ops::kSgdUpdate(update), sgd.lr(), {"velocity"}};
  }
  const proto::AdamW& adamw = train.adamw();
  ops::AdamW update = {.weight_decay = adamw.weight_decay()};
  if (adamw.has_beta1()) update.beta1 = adamw.beta1();
  if (adamw.has_beta2()) update.beta2 = adamw.beta2();
  if (adamw.has_eps()) update.eps = adamw.eps();
  return {ops::kAdamWUpdate(update), adamw.lr(), {"first_moment", "second_moment"}};
}

// The learning rate, clip factor and skip flag of this step, on all ranks.
ValueId AddFactors(Graph& graph, const proto::Train& train, const Optimizer& optimizer,
                   ValueId summary) {
  Builder builder = StepBuilder(graph, "optimizer");
  const Layout& everywhere = graph.layout(summary);
  const auto metrics = [&](std::string_view prefix) {
    const auto matches = [&](const NamedValue& metric) { return metric.name.starts_with(prefix); };
    const int64_t first = std::ranges::find_if(graph.metrics, matches) - graph.metrics.begin();
    return builder.Placed(
        builder.Slice(summary, 0, first, std::ranges::count_if(graph.metrics, matches)),
        everywhere);
  };
  const ValueId squared_norm =
      builder.Placed(builder.Emit(ops::kSum({{0}}), {metrics(kSquaredNormOf)}), everywhere);
  const proto::Schedule& schedule = train.schedule();
  ops::UpdateSchedule settings = {
      .learning_rate = optimizer.lr,
      .warmup_steps = schedule.warmup_steps(),
      .decay = static_cast<ops::UpdateSchedule::Decay>(schedule.decay()),
      .final_learning_rate = schedule.final_lr(),
      .decay_steps = schedule.decay_steps() != 0 ? schedule.decay_steps() : train.steps(),
      .clip_norm = train.clip_norm()};
  if (const auto* adamw = optimizer.update.If<ops::AdamW>()) {
    settings.beta1 = adamw->beta1;
    settings.beta2 = adamw->beta2;
  }
  return builder.Placed(
      builder.Emit(ops::kUpdateFactors(settings), {squared_norm, metrics("faults")}), everywhere);
}

void AddUpdate(Builder& builder, const Variable& variable, const proto::Variable& written,
               const Optimizer& optimizer, ValueId factors) {
  Graph& graph = builder.graph();
  const Layout& layout = graph.layout(variable.gradient);
  const TensorType& type = graph.type(variable.value);
  const ValueId shard = builder.Reshard(variable.value, layout, "");
  std::vector<ValueId> inputs = {factors, variable.gradient, shard};
  for (const std::string_view name : optimizer.state) {
    inputs.push_back(builder.Placed(builder.Emit(ops::kOptimizerState({type})), layout));
    graph.values[inputs.back()].name = absl::StrCat(variable.names[0], "/", name);
  }
  Op update = optimizer.update;
  const auto adjust = [&](auto& settings) {
    if (written.has_lr_scale()) settings.lr_scale = written.lr_scale();
    if (written.has_weight_decay()) settings.weight_decay = written.weight_decay();
  };
  update.Is(ops::kSgdUpdate) ? adjust(update.Edit<ops::Sgd>()) : adjust(update.Edit<ops::AdamW>());
  const ValueId updated =
      builder.Placed(builder.Emit(std::move(update), std::move(inputs)), layout);
  if (shard == variable.value) return;
  builder.Placed(builder.Emit(ops::kReshardInto, {updated, variable.value}),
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
