#include "job/passes/optimizer.h"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <set>
#include <vector>

#include "job/kinds/indexing.h"
#include "job/kinds/reductions.h"
#include "job/kinds/sources.h"
#include "job/kinds/training.h"
#include "job/optimizers/groups.h"
#include "job/optimizers/update.h"
#include "job/passes/results.h"

namespace troupe {
namespace {

// The gradients' squared norms come grouped by placement. Their sum must not depend on where a
// pipeline is cut, so they are put back in the order of the variables.
ValueId InOrderOfVariables(Builder& builder, ValueId norms) {
  const Graph& graph = builder.graph();
  // The variables of an eager update can have one name.
  std::multimap<std::string_view, int64_t> positions;
  for (const NamedValue& metric : graph.metrics) {
    if (!metric.name.starts_with(kSquaredNormOf)) continue;
    positions.emplace(std::string_view(metric.name).substr(kSquaredNormOf.size()),
                      positions.size());
  }
  ops::Literal order = {{DType::kI64, builder.shape(norms)}};
  std::set<const Placement*> placements;
  for (const Variable& variable : graph.variables) {
    if (!variable.trained) continue;
    order.words.push_back(positions.extract(positions.lower_bound(variable.names[0])).mapped());
    placements.insert(graph.layout(variable.value).placement);
  }
  if (placements.size() < 2) return norms;
  const Layout& everywhere = graph.layout(norms);
  const ValueId indices = builder.Placed(builder.Emit(ops::kLiteral(std::move(order))), everywhere);
  return builder.Placed(builder.Emit(ops::kGather({0, builder.shape(norms)[0]}), {norms, indices}),
                        everywhere);
}

// On all ranks.
SharedValues AddFactorsAndSettings(Graph& graph, const proto::Job& job, ValueId summary) {
  Builder builder = StepBuilder(graph, "optimizer");
  const Layout& everywhere = graph.layout(summary);
  const ValueId settings =
      builder.Placed(builder.Emit(ops::kReadSettings({job.variable_size()})), everywhere);
  const auto metrics = [&](std::string_view prefix) {
    const auto matches = [&](const NamedValue& metric) { return metric.name.starts_with(prefix); };
    const int64_t first = std::ranges::find_if(graph.metrics, matches) - graph.metrics.begin();
    return builder.Placed(
        builder.Slice(summary, 0, first, std::ranges::count_if(graph.metrics, matches)),
        everywhere);
  };
  const ValueId norms = InOrderOfVariables(builder, metrics(kSquaredNormOf));
  const ValueId squared_norm = builder.Placed(builder.Emit(ops::kSum({{0}}), {norms}), everywhere);
  const ValueId factors = builder.Emit(ops::kUpdateFactors({job.train().clip_norm()}),
                                       {squared_norm, metrics("faults")});
  return {builder.Placed(factors, everywhere), settings};
}

// The variables of one group on one placement.
struct Batch {
  const Rule* rule = nullptr;
  const Placement* placement = nullptr;
  std::vector<Update> updates;
};

}  // namespace

std::vector<bool> ShardedByDefault(const proto::Job& job, DeviceKind device) {
  // Below this, sharing out the update saves less time than it takes.
  const int64_t fewest_elements = device == DeviceKind::kCuda ? 1 << 18 : 1 << 12;
  // On a CPU they stay out of buckets, and a model of very many tensors must not spend its step on
  // starting collectives.
  const int64_t most_variables = device == DeviceKind::kCuda ? job.variable_size() : 1024;
  if (job.train().has_zero()) return {};
  const std::vector<VariableGroup> groups = GroupsOf(job.train());
  std::vector<std::pair<int64_t, int>> candidates;
  for (int index = 0; index < job.variable_size(); ++index) {
    const proto::Variable& variable = job.variable(index);
    const size_t group = FindGroup(groups, variable.group());
    const int64_t elements = ElementCount(Shape(variable.shape().begin(), variable.shape().end()));
    if (!variable.frozen() && elements >= fewest_elements && group < groups.size() &&
        groups[group].rule != nullptr && groups[group].rule->is_elementwise()) {
      candidates.emplace_back(elements, index);
    }
  }
  std::ranges::sort(candidates, std::greater());
  std::vector<bool> sharded(job.variable_size());
  for (const auto& [elements, index] : candidates | std::views::take(most_variables))
    sharded[index] = true;
  return sharded;
}

absl::Status AddUpdates(Graph& graph, const proto::Job& job, ValueId summary) {
  const std::vector<VariableGroup> groups = GroupsOf(job.train());
  const SharedValues everywhere = AddFactorsAndSettings(graph, job, summary);
  const std::vector<int> producers = Producers(graph);
  std::map<const Placement*, SharedValues> shared;
  std::vector<Batch> batches;
  for (const Variable& variable : graph.variables) {
    if (!variable.trained) continue;
    const Node source = graph.nodes[producers[variable.value]];
    const Rule& rule = *groups[FindGroup(groups, job.variable(variable.job_index).group())].rule;
    TROUPE_RETURN_IF_ERROR(Annotate(rule.CheckShape(graph.shape(variable.value)),
                                    graph.origins[source.origin].description));
    if (!shared.contains(source.placement)) {
      Builder builder(graph, source, Role::kUpdate);
      const Layout here = Layout::Uniform(source.placement, Sbp::Broadcast());
      shared[source.placement] = {builder.Reshard(everywhere.factors, here, ""),
                                  builder.Reshard(everywhere.settings, here, "")};
    }
    auto batch = std::ranges::find_if(batches, [&](const Batch& known) {
      return known.rule == &rule && known.placement == source.placement;
    });
    if (batch == batches.end()) batch = batches.insert(batch, Batch{&rule, source.placement});
    batch->updates.emplace_back(graph, variable, source, shared[source.placement],
                                rule.state_names(), job.train().has_average());
  }
  for (Batch& batch : batches) batch.rule->Emit(batch.updates);
  return absl::OkStatus();
}

}  // namespace troupe
