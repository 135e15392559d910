#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/checkpoint/checkpointer.h"
#include "runtime/execute/executor.h"
#include "runtime/observe/gradient_watch.h"
#include "runtime/observe/trace.h"
#include "runtime/options.pb.h"
#include "runtime/session/arena.h"
#include "runtime/session/initialize.h"
#include "runtime/session/state_table.h"

namespace troupe {

// Names one of a session's plans. It is the same on all ranks, and is never given out twice.
enum class PlanId : int64_t {};

struct StepResult {
  int64_t step = 0;  // From 0.
  Metrics metrics;
  std::optional<GradientWatch::Verdict> gradients;  // Of a plan that trains.
};

// One rank's state, its plans and the arena that they share. Everything that runs a plan is a
// client of it: the client compiles the plans, numbers the steps and supplies the batches.
//
// One thread uses a session. Unless a method says otherwise, every rank calls it in the same order,
// and all get the same status. A device or transport that fails aborts the other ranks instead.
class Session {
 public:
  struct Setup {
    Rank* rank = nullptr;  // Outlives the session.
    Notifier notify;       // Tells the user something. Only rank 0's is called.
    GradientWatch::Limit skipped_steps;
    FiringHook before_firing;
    // Optional: whether this rank wants Run to stop. Asked once a step, on the compute thread.
    std::function<bool()> wants_stop;
    Notifier log;  // Optional. It gets every notice, on every rank.
  };
  explicit Session(Setup setup);

  // Plans can be added between any two steps, as for a batch of a new shape. They find the
  // variables and the optimiser state of earlier plans by name. Plans that are added together are
  // refused together if they do not fit, before anything is allocated.
  absl::StatusOr<std::vector<PlanId>> AddPlans(std::vector<proto::Plan> plans);
  absl::StatusOr<PlanId> AddPlan(proto::Plan plan);
  // For a plan whose state is the client's, such as eager tensors. `buffers` has the address of
  // each of its STATE buffers, and that memory outlives the plan.
  absl::StatusOr<PlanId> AddPlanOver(proto::Plan plan, std::vector<std::byte*> buffers);
  // Communicates nothing. The variables stay.
  void RemovePlan(PlanId id);

  // These two are local.
  const proto::Plan& plan(PlanId id) const { return plans_.at(id).plan; }
  const StateView& state(PlanId id) const { return plans_.at(id).state; }

  absl::Status InitializeVariables(PlanId id, const InitialValues& values);
  // For a checkpoint to compare its frozen variables with. The file must last until Resume returns.
  FrozenSource FrozenSourceOf(PlanId id, const InitialValues& values) const;
  // These two are local. They copy this rank's whole shard of one of the plan's variables,
  // optimiser states or outputs. TensorFile gathers whole tensors.
  absl::Status Read(PlanId id, const proto::StoredTensor& tensor, std::span<std::byte> to) const;
  absl::Status Write(PlanId id, const proto::StoredTensor& tensor, std::span<const std::byte> from);

  // Makes the plan's kernels, CUDA graphs and connections now, rather than in its first step.
  absl::Status Prepare(PlanId id);
  // Runs one step to its end. A step with bad data fails and updates nothing, and the session can
  // go on.
  absl::StatusOr<StepResult> Step(PlanId id, const StepSettings& settings, Feed feed);
  // Runs `count` steps with consecutive numbers, each queued while the one before still runs. If a
  // rank wants to stop, all finish the same step and return kCancelled. What `feed` refers to must
  // outlive the session, because after a device's failure the loader may still be reading.
  absl::Status Run(PlanId id, const StepSettings& first, int64_t count, Feed feed,
                   const std::function<void(const StepResult&)>& after_step);
  // Local: whether a device or the transport has failed. After any other error of a step, the ranks
  // still agree, and the state is that of the last good step.
  bool is_broken() const;
  // Local. It no longer is after a Step in which it broke.
  bool is_prepared(PlanId id) const { return plans_.at(id).executor != nullptr; }

  // Locks the folder that the options name, and gives it up first if it has one already.
  absl::Status OpenCheckpoints(const proto::RunOptions& options);
  // Says that checkpoints hold the state of this plan, which was compiled from the run's job. It
  // comes before the next four, and again if that plan is removed.
  absl::Status SetCheckpointPlan(PlanId id, CheckpointedRun run);
  // Restores the newest checkpoint, if there is one.
  absl::StatusOr<std::optional<Resumption>> Resume(int64_t last_step);
  // Once the variables have their values: stores the frozen ones, and notes the weights' metadata.
  absl::Status StartCheckpoints(const Metadata& metadata);
  // Copies the state to the host, and writes it in the background.
  absl::Status BeginCheckpoint(const CheckpointStep& step);
  // Waits until that is published. Once one has failed, this and BeginCheckpoint say so.
  absl::Status FinishCheckpoint();
  // Local, and from any thread: whether this rank's writing has failed.
  bool checkpoint_failed() const { return checkpointer_ != nullptr && checkpointer_->failed(); }

  // Records the steps of one plan, from `first_step` on: always its last firings, for when it
  // stalls or fails, and a whole trace if the options ask for one.
  absl::Status StartTrace(PlanId id, const proto::RunOptions& options, int64_t first_step);
  // Local: how long the client waited for a step's batch, which a trace counts as loading it.
  void NoteWaitForBatch(PlanId id, int64_t step, std::chrono::nanoseconds wait) {
    if (traced_plan_ == id) trace_->NoteWaitForBatch(step, wait);
  }
  // Writes the trace, or the last firings if `outcome` is an error.
  absl::Status FinishTrace(const absl::Status& outcome);

  // Tells the user how the ranks are set up and which slow paths they have taken, each only once.
  absl::Status ReportNotices();
  // Local. It does nothing for an empty notice, and only logs on another rank than 0.
  void Notify(const std::string& notice) const;

 private:
  struct Entry {
    proto::Plan plan;
    StateView state;
    std::shared_ptr<std::byte> allocation;  // Holds its outputs.
    std::vector<GradientWatch::Gradient> gradients;
    std::unique_ptr<Executor> executor;  // Null until it is prepared.
  };

  Transport& host() const { return *setup_.rank->host; }
  absl::StatusOr<std::shared_ptr<std::byte>> Reserve(int64_t state_bytes,
                                                     std::span<const proto::Plan> plans);
  PlanId Enter(proto::Plan plan, std::vector<std::byte*> buffers);
  absl::Status CopyShard(const proto::StoredTensor& tensor, void* to, const void* from,
                         size_t bytes) const;
  absl::Status CheckCheckpointPlan() const;

  const Setup setup_;
  Arena arena_;
  StateTable table_;
  GradientWatch gradient_watch_;
  std::unique_ptr<Checkpointer> checkpointer_;
  std::optional<PlanId> checkpoint_plan_;
  std::unique_ptr<Trace> trace_;
  std::optional<PlanId> traced_plan_;
  int64_t added_plans_ = 0;
  std::set<std::string> plan_notices_;  // Those that were given. Plans of other shapes repeat them.
  std::map<PlanId, Entry> plans_;       // Last, so that their threads stop first.
};

}  // namespace troupe
