#include "runtime/script/plan_cache.h"

#include <algorithm>

#include "comm/host_collectives.h"
#include "job/compile.h"
#include "job/kinds/step.h"
#include "job/lower/lower.h"
#include "job/optimizers/state_names.h"
#include "job/report/hardware.h"

namespace troupe {
namespace {

// A plan's memory on the host grows with its job's ops, and a forward plan also owns its outputs.
// Both are the same on all ranks, so all drop the same plans.
constexpr size_t kMostPlans = 256;
constexpr int64_t kMostOps = 100'000;
constexpr int64_t kMostOutputBytes = int64_t{256} << 20U;

// Has the plan read each trained variable's average, which the session knows as optimiser state.
void ReadAverages(const std::map<std::string, Sbps>& stored, proto::Plan& plan) {
  google::protobuf::RepeatedPtrField<proto::StoredTensor> variables;
  for (proto::StoredTensor& variable : *plan.mutable_variable()) {
    const std::string average = StateName(variable.name(0), kAverage);
    if (stored.contains(average)) variable.set_name(0, average);
    (stored.contains(average) ? *plan.mutable_optimizer_state() : variables)
        .Add(std::move(variable));
  }
  *plan.mutable_variable() = std::move(variables);
}

}  // namespace

// Micro-batches are equal, so rows that the usual number does not divide get the fewest that are no
// larger than usual.
int64_t PlanCache::MicroBatchesFor(int64_t rows) const {
  if (rows % micro_batches_ == 0) return micro_batches_;
  const int64_t most_rows = std::max(micro_batch_rows_, DivideRoundingUp(rows, micro_batches_));
  int64_t count = DivideRoundingUp(rows, most_rows);
  while (rows % count != 0) ++count;
  return count;
}

absl::StatusOr<JobFile> PlanCache::LayOut(const Key& key) {
  const ScriptProgram& program = programs_.at(key.program);
  const auto known = laid_out_.find(key.program);
  JobFile file = known != laid_out_.end() ? known->second : program.file;
  for (int input = 0; input < file.job.input_size(); ++input) {
    const Shape& shape = key.shapes[input];
    file.job.mutable_input(input)->mutable_shape()->Assign(shape.begin(), shape.end());
  }
  const int64_t rows = key.shapes[0][0];
  if (!state_plan_) {
    const int64_t asked = file.job.train().micro_batches();
    micro_batches_ = std::max<int64_t>(asked, 1);
    Strategy given;
    if (asked > 0) given.micro_batches = MicroBatchesFor(rows);
    TROUPE_ASSIGN_OR_RETURN(strategy_, choose_(file, given));
    if (asked == 0) micro_batches_ = strategy_->micro_batches.value_or(1);
    micro_batch_rows_ = DivideRoundingUp(rows, micro_batches_);
    first_program_ = key.program;
  }
  if (known == laid_out_.end()) {
    const Hardware hardware = HardwareOf(file.job, rank_.target.device);
    const proto::Job* like = state_plan_ ? &laid_out_.at(first_program_).job : nullptr;
    TROUPE_ASSIGN_OR_RETURN(file, WithStrategy(std::move(file), *strategy_, hardware, like));
    laid_out_[key.program] = file;
  }
  file.job.mutable_train()->set_micro_batches(MicroBatchesFor(rows));
  return file;
}

absl::StatusOr<proto::Plan> PlanCache::Compile(const Key& key) {
  TROUPE_ASSIGN_OR_RETURN(const JobFile file, LayOut(key));
  const int ranks = rank_.host->size();
  if (!programs_.at(key.program).trains) {
    const auto stored_as = [&](const std::string& name) {
      const std::string average = StateName(name, kAverage);
      const auto found = stored_.find(key.average && stored_.contains(average) ? average : name);
      return found != stored_.end() ? &found->second : nullptr;
    };
    TROUPE_ASSIGN_OR_RETURN(Graph graph, CompileForward(file, ranks, stored_as, rank_.target));
    TROUPE_ASSIGN_OR_RETURN(proto::Plan plan, Lower(std::move(graph), file.job, rank_.target));
    if (key.average) ReadAverages(stored_, plan);
    return plan;
  }
  TROUPE_ASSIGN_OR_RETURN(Graph graph, CompileStep(file, ranks, rank_.target));
  for (const Node& node : graph.nodes) {
    if (!node.Is(ops::kVariable, ops::kOptimizerState)) continue;
    stored_.emplace(graph.values[node.outputs[0]].name, graph.layout(node.outputs[0]).sbp);
  }
  return Lower(std::move(graph), file.job, rank_.target);
}

absl::StatusOr<PlanId> PlanCache::Get(const Key& key) {
  if (const auto kept = std::ranges::find(entries_, key, &Entry::key); kept != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, kept);
    return kept->id;
  }
  absl::StatusOr<proto::Plan> plan = Compile(key);
  TROUPE_RETURN_IF_ERROR(AgreeOn(*rank_.host, plan.status()));
  Entry entry{.key = key, .ops = programs_.at(key.program).file.job.op_size()};
  for (const proto::StoredTensor& output : plan->output())
    entry.output_bytes += ElementCount(output.shape()) * SizeOf(static_cast<DType>(output.dtype()));
  // An optimiser can gain state, as SGD does when its momentum rises from 0.
  const bool names_more = !state_plan_ || (programs_.at(key.program).trains &&
                                           plan->optimizer_state_size() >
                                               session_.plan(*state_plan_).optimizer_state_size());
  TROUPE_ASSIGN_OR_RETURN(entry.id, session_.AddPlan(*std::move(plan)));
  ++compilations_;
  if (names_more) {
    state_plan_ = entry.id;
    state_program_ = key.program;
  }
  entries_.push_front(std::move(entry));
  DropLeastRecent();
  return entries_.front().id;
}

void PlanCache::DropLeastRecent() {
  size_t plans = 0;
  int64_t ops = 0;
  int64_t output_bytes = 0;
  std::erase_if(entries_, [&](const Entry& entry) {
    ops += entry.ops;
    output_bytes += entry.output_bytes;
    const bool fits = ++plans <= kMostPlans && ops <= kMostOps &&
                      (entry.output_bytes == 0 || output_bytes <= kMostOutputBytes);
    if (fits || plans == 1 || entry.id == state_plan_ || entry.id == pinned_) return false;
    session_.RemovePlan(entry.id);
    return true;
  });
}

}  // namespace troupe
