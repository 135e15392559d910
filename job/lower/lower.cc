#include "job/lower/lower.h"

#include <utility>

#include "actor/dry_run.h"
#include "job/lower/actors.h"
#include "job/lower/lower_nodes.h"
#include "job/lower/memory.h"
#include "job/plan/plan.h"

namespace troupe {
namespace {

template <typename GraphReference>
absl::StatusOr<proto::Plan> MakePlan(GraphReference&& graph, const proto::Job& job,
                                     const Target& target) {
  proto::Plan plan;
  plan.set_rank(target.rank);
  plan.set_micro_batches(graph.micro_batches);
  plan.mutable_notice()->Assign(graph.notices.begin(), graph.notices.end());
  const Timetable timetable = graph.timetable;
  if (!timetable.schedule.empty()) {
    plan.mutable_pipeline()->set_schedule(timetable.schedule);
    plan.mutable_pipeline()->set_chunks(timetable.chunks);
    plan.mutable_pipeline()->set_bubble(timetable.bubble);
  }
  BuildActors(LowerNodes(std::forward<GraphReference>(graph), job, target, plan), timetable,
              target.one_op_per_actor, plan);
  TROUPE_RETURN_IF_ERROR(Annotate(DryRun(ProgramOf(plan)),
                                  absl::StrCat("the plan of rank ", target.rank, " could stall")));
  // Sizes add up in 64 bits, which a job far too large for any device could overflow.
  double bytes = 0;
  for (const proto::PlannedBuffer& buffer : plan.buffer()) {
    bytes += static_cast<double>(buffer.bytes()) * buffer.slots();
  }
  if (bytes > 0x1p62) return Refusal("the job's tensors add up to more than 2^62 bytes");
  PlanMemory(target, plan);
  return plan;
}

}  // namespace

absl::StatusOr<proto::Plan> Lower(const Graph& graph, const proto::Job& job, const Target& target) {
  return MakePlan(graph, job, target);
}

absl::StatusOr<proto::Plan> Lower(Graph&& graph, const proto::Job& job, const Target& target) {
  return MakePlan(std::move(graph), job, target);
}

}  // namespace troupe
