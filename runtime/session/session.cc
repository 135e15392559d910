#include "runtime/session/session.h"

#include <algorithm>
#include <utility>

#include "comm/host_collectives.h"
#include "job/plan/plan.h"

namespace troupe {

Session::Session(Setup setup)
    : setup_(std::move(setup)), arena_(*setup_.rank), gradient_watch_(setup_.skipped_steps) {}

absl::StatusOr<std::shared_ptr<std::byte>> Session::Reserve(int64_t state_bytes,
                                                            std::span<const proto::Plan> plans) {
  Arena::Request request{state_bytes};
  for (const proto::Plan& plan : plans) {
    request.scratch_bytes = std::max(request.scratch_bytes, Executor::ScratchBytes(plan));
  }
  TROUPE_ASSIGN_OR_RETURN(const bool scratch_moves, arena_.Check(request, plans[0]));
  // Executors and their CUDA graphs hold addresses in the scratch. Making one again takes all
  // ranks, so all drop theirs if the scratch of any moves.
  if (scratch_moves) {
    for (auto& [id, entry] : plans_) entry.executor = nullptr;
  }
  return arena_.Grant(request);
}

PlanId Session::Enter(proto::Plan plan, std::vector<std::byte*> buffers) {
  const auto id = static_cast<PlanId>(added_plans_++);
  Entry& entry = plans_[id];
  entry.plan = std::move(plan);
  entry.state = {&entry.plan, std::move(buffers)};
  entry.gradients = GradientWatch::GradientsOf(entry.plan);
  for (const std::string& notice : entry.plan.notice()) {
    if (plan_notices_.insert(notice).second) Notify(notice);
  }
  return id;
}

absl::StatusOr<std::vector<PlanId>> Session::AddPlans(std::vector<proto::Plan> plans) {
  std::vector<PlanId> ids;
  if (plans.empty()) return ids;
  const absl::StatusOr<StateTable::Layout> layout = table_.LayOut(plans);
  TROUPE_RETURN_IF_ERROR(AgreeOn(host(), layout.status()));
  TROUPE_ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> allocation,
                          Reserve(layout->new_bytes, plans));
  table_.Add(*layout, allocation);
  for (size_t index = 0; index < plans.size(); ++index) {
    std::vector<std::byte*> buffers(plans[index].buffer_size());
    for (const auto& [buffer, place] : layout->buffers[index]) {
      buffers[buffer] = (place.allocation ? place.allocation : allocation).get() + place.offset;
    }
    ids.push_back(Enter(std::move(plans[index]), std::move(buffers)));
    Entry& entry = plans_.at(ids.back());
    entry.allocation = allocation;
    entry.state.variables_are_one_allocation = true;
  }
  return ids;
}

absl::StatusOr<PlanId> Session::AddPlan(proto::Plan plan) {
  std::vector<proto::Plan> plans;
  plans.push_back(std::move(plan));
  TROUPE_ASSIGN_OR_RETURN(const std::vector<PlanId> ids, AddPlans(std::move(plans)));
  return ids[0];
}

absl::StatusOr<PlanId> Session::AddPlanOver(proto::Plan plan, std::vector<std::byte*> buffers) {
  TROUPE_RETURN_IF_ERROR(Reserve(0, {&plan, 1}).status());
  return Enter(std::move(plan), std::move(buffers));
}

void Session::RemovePlan(PlanId id) {
  plans_.erase(id);
  if (checkpoint_plan_ == id) checkpoint_plan_.reset();
  if (plans_.empty()) arena_.FreeScratch();
}

absl::Status Session::InitializeVariables(PlanId id, const InitialValues& values) {
  const absl::StatusOr<std::string> notice =
      troupe::InitializeVariables(state(id), values, *setup_.rank->streams[proto::Actor::COMPUTE]);
  TROUPE_RETURN_IF_ERROR(AgreeOn(host(), notice.status()));
  Notify(*notice);
  return absl::OkStatus();
}

FrozenSource Session::FrozenSourceOf(PlanId id, const InitialValues& values) const {
  FrozenSource source;
  for (const proto::StoredTensor& variable : plan(id).variable()) {
    if (values.IsInFile(variable)) source.loaded.insert(variable.name(0));
  }
  source.initialize = [this, id, values](const VariableNames& names) {
    return InitializeSome(state(id), values, names, *setup_.rank->streams[proto::Actor::COMPUTE]);
  };
  return source;
}

absl::Status Session::CopyShard(const proto::StoredTensor& tensor, void* to, const void* from,
                                size_t bytes) const {
  const int64_t held = tensor.has_shard() ? BytesOf(tensor.shard()) : 0;
  if (held != bytes) {
    return Refusal("rank ", setup_.rank->index(), " holds ", held, " bytes of '", tensor.name(0),
                   "', not ", bytes);
  }
  if (held == 0) return absl::OkStatus();
  Stream& stream = *setup_.rank->streams[proto::Actor::COMPUTE];
  TROUPE_RETURN_IF_ERROR(stream.Bind());
  TROUPE_RETURN_IF_ERROR(stream.Copy(to, from, held));
  return stream.Synchronize();
}

absl::Status Session::Read(PlanId id, const proto::StoredTensor& tensor,
                           std::span<std::byte> to) const {
  const std::byte* shard = tensor.has_shard() ? state(id).AddressOf(tensor) : nullptr;
  return CopyShard(tensor, to.data(), shard, to.size());
}

absl::Status Session::Write(PlanId id, const proto::StoredTensor& tensor,
                            std::span<const std::byte> from) {
  std::byte* shard = tensor.has_shard() ? state(id).AddressOf(tensor) : nullptr;
  return CopyShard(tensor, shard, from.data(), from.size());
}

absl::Status Session::Prepare(PlanId id) {
  Entry& entry = plans_.at(id);
  if (entry.executor != nullptr) return absl::OkStatus();
  // The scratch is large enough already, unless a later plan's attempt to enlarge it has failed.
  TROUPE_RETURN_IF_ERROR(Reserve(0, {&entry.plan, 1}).status());
  TROUPE_ASSIGN_OR_RETURN(entry.executor,
                          Executor::Create({setup_.rank, entry.state, arena_.scratch(),
                                            setup_.before_firing, setup_.wants_stop}));
  return absl::OkStatus();
}

absl::Status Session::Run(PlanId id, const StepSettings& first, int64_t count, Feed feed,
                          const std::function<void(const StepResult&)>& after_step) {
  TROUPE_RETURN_IF_ERROR(Prepare(id));
  const Entry& entry = plans_.at(id);
  Trace* const trace = traced_plan_ == id ? trace_.get() : nullptr;
  if (trace != nullptr) trace->DiscardFrom(first.step);
  absl::Status watched;
  const auto observe = [&](int64_t step, const Metrics& metrics) {
    StepResult result{step, metrics};
    if (!entry.gradients.empty()) {
      result.gradients = gradient_watch_.Observe(step + 1, entry.gradients, metrics.values);
      Notify(result.gradients->notice);
      watched.Update(result.gradients->status);
      if (!watched.ok()) entry.executor->Stop();
    }
    after_step(result);
  };
  const absl::Status status = entry.executor->Run({first, count, std::move(feed), trace}, observe);
  return watched.ok() ? status : watched;
}

absl::StatusOr<StepResult> Session::Step(PlanId id, const StepSettings& settings, Feed feed) {
  std::optional<StepResult> result;
  const absl::Status status =
      Run(id, settings, 1, std::move(feed), [&](const StepResult& ended) { result = ended; });
  // A wish to stop cancels nothing when there is no further step.
  if (result && (status.ok() || absl::IsCancelled(status))) return *std::move(result);
  // This joins the threads, so that the caller may free what the feed reads.
  std::unique_ptr<Executor>& executor = plans_.at(id).executor;
  if (executor != nullptr && executor->is_broken()) executor = nullptr;
  return status;
}

bool Session::is_broken() const {
  return std::ranges::any_of(plans_, [](const auto& plan) {
    return plan.second.executor != nullptr && plan.second.executor->is_broken();
  });
}

absl::Status Session::OpenCheckpoints(const proto::RunOptions& options) {
  checkpoint_plan_.reset();
  if (const std::unique_ptr<Checkpointer> earlier = std::move(checkpointer_)) {
    TROUPE_RETURN_IF_ERROR(earlier->Finish());
  }
  const auto notify = [this](const std::string& notice) { Notify(notice); };
  TROUPE_ASSIGN_OR_RETURN(checkpointer_, Checkpointer::Open(options, *setup_.rank, notify));
  return absl::OkStatus();
}

absl::Status Session::SetCheckpointPlan(PlanId id, CheckpointedRun run) {
  if (checkpointer_ == nullptr) return absl::FailedPreconditionError("no folder of checkpoints");
  if (checkpoint_plan_ == id) return absl::OkStatus();
  checkpoint_plan_.reset();
  TROUPE_RETURN_IF_ERROR(checkpointer_->SetState(state(id), std::move(run)));
  checkpoint_plan_ = id;
  return absl::OkStatus();
}

absl::Status Session::CheckCheckpointPlan() const {
  if (checkpoint_plan_) return absl::OkStatus();
  return absl::FailedPreconditionError("no plan says what a checkpoint holds");
}

absl::StatusOr<std::optional<Resumption>> Session::Resume(int64_t last_step) {
  TROUPE_RETURN_IF_ERROR(CheckCheckpointPlan());
  return checkpointer_->Resume(last_step);
}

absl::Status Session::StartCheckpoints(const Metadata& metadata) {
  TROUPE_RETURN_IF_ERROR(CheckCheckpointPlan());
  return checkpointer_->Start(metadata);
}

absl::Status Session::BeginCheckpoint(const CheckpointStep& step) {
  TROUPE_RETURN_IF_ERROR(CheckCheckpointPlan());
  return checkpointer_->Begin(step);
}

absl::Status Session::FinishCheckpoint() {
  return checkpointer_ != nullptr ? checkpointer_->Finish() : absl::OkStatus();
}

absl::Status Session::StartTrace(PlanId id, const proto::RunOptions& options, int64_t first_step) {
  if (traced_plan_) return absl::FailedPreconditionError("a trace is being recorded already");
  TROUPE_ASSIGN_OR_RETURN(trace_, Trace::Open(plan(id), options, *setup_.rank, first_step));
  traced_plan_ = id;
  return absl::OkStatus();
}

absl::Status Session::FinishTrace(const absl::Status& outcome) {
  if (!std::exchange(traced_plan_, std::nullopt)) return absl::OkStatus();
  const absl::StatusOr<std::string> notice = trace_->Finish(outcome);
  // After a failure, the threads of a broken executor may still be recording.
  if (outcome.ok()) trace_ = nullptr;
  if (notice.ok()) Notify(*notice);
  return notice.status();
}

absl::Status Session::ReportNotices() {
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> notices, setup_.rank->GatherNotices());
  for (const std::string& notice : notices) Notify(notice);
  return absl::OkStatus();
}

void Session::Notify(const std::string& notice) const {
  if (notice.empty()) return;
  if (setup_.log) setup_.log(notice);
  if (setup_.rank->index() == 0 && setup_.notify) setup_.notify(notice);
}

}  // namespace troupe
