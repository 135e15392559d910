#include "runtime/script/checkpoints.h"

#include <utility>

namespace troupe {

absl::Status ScriptCheckpoints::Open(Session& session, const std::string& folder) {
  if (folder == open_folder_) return absl::OkStatus();
  open_folder_.clear();
  described_.reset();
  proto::RunOptions options = options_;
  options.set_checkpoint_dir(folder);
  TROUPE_RETURN_IF_ERROR(session.OpenCheckpoints(options));
  open_folder_ = folder;
  return absl::OkStatus();
}

absl::Status ScriptCheckpoints::Peek(Session& session, const std::string& resume_from,
                                     proto::ScriptReply& reply) {
  if (has_folder()) TROUPE_RETURN_IF_ERROR(Open(session, options_.checkpoint_dir()));
  for (const std::string& folder : {options_.checkpoint_dir(), resume_from}) {
    if (folder.empty()) continue;
    TROUPE_ASSIGN_OR_RETURN(const std::optional<StoredCheckpoint> newest,
                            FindNewest(folder, *rank_.host,
                                       [&](const std::string& notice) { session.Notify(notice); }));
    if (!newest) continue;
    resumed_folder_ = folder;
    reply.set_steps(newest->manifest().step());
    reply.set_script_state(newest->manifest().script_state());
    return absl::OkStatus();
  }
  return resume_from.empty() ? absl::OkStatus() : Refusal(resume_from, ": has no checkpoint");
}

absl::Status ScriptCheckpoints::Describe(Session& session, const PlanCache& plans,
                                         const std::string& folder) {
  TROUPE_RETURN_IF_ERROR(Open(session, folder));
  // Shapes and rates change from step to step, and a resume need not report that.
  proto::Job job = plans.state_job();
  job.clear_input();
  job.mutable_train()->clear_group();
  // The script has given the frozen variables their values, for the checkpoint to be compared with.
  FrozenSource frozen = {.initialize = [](const VariableNames&) { return absl::OkStatus(); }};
  frozen.loaded = FrozenVariablesOf(session.plan(plans.state_plan()));
  return session.SetCheckpointPlan(plans.state_plan(),
                                   {.job = &job,
                                    .frozen = std::move(frozen),
                                    .stores_frozen = folder == options_.checkpoint_dir()});
}

absl::StatusOr<int64_t> ScriptCheckpoints::Restore(Session& session, const PlanCache& plans) {
  // The session may be a new one.
  open_folder_.clear();
  int64_t steps = 0;
  if (!resumed_folder_.empty()) {
    TROUPE_RETURN_IF_ERROR(Describe(session, plans, resumed_folder_));
    TROUPE_ASSIGN_OR_RETURN(const std::optional<Resumption> resumed, session.Resume(INT64_MAX));
    if (!resumed) return absl::DataLossError(resumed_folder_ + ": its checkpoint has gone");
    steps = resumed->step;
  }
  // Now, so that a lack of memory for the copy costs no training.
  if (has_folder()) TROUPE_RETURN_IF_ERROR(Describe(session, plans, options_.checkpoint_dir()));
  return steps;
}

absl::Status ScriptCheckpoints::Write(Session& session, const PlanCache& plans,
                                      const std::string& folder, const CheckpointStep& step) {
  const std::string& target = folder.empty() ? options_.checkpoint_dir() : folder;
  if (target != open_folder_ || described_ != plans.state_plan()) {
    TROUPE_RETURN_IF_ERROR(Describe(session, plans, target));
    TROUPE_RETURN_IF_ERROR(session.StartCheckpoints({}));
    described_ = plans.state_plan();
  }
  TROUPE_RETURN_IF_ERROR(session.BeginCheckpoint(step));
  return target == options_.checkpoint_dir() ? absl::OkStatus() : session.FinishCheckpoint();
}

}  // namespace troupe
