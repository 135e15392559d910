#include "runtime/execute/executor.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "comm/host_collectives.h"
#include "job/plan/plan.h"
#include "runtime/execute/bind.h"
#include "runtime/observe/describe_rank.h"
#include "runtime/observe/trace.h"

namespace troupe {
namespace {

// The host queues the next step while the device works on this one.
constexpr int64_t kStepsInFlight = 2;

}  // namespace

std::optional<double> Metrics::Find(std::string_view name) const {
  const auto found = std::ranges::find(plan->metric(), name);
  if (found == plan->metric().end()) return std::nullopt;
  return values[found - plan->metric().begin()];
}

int64_t Executor::ScratchBytes(const proto::Plan& plan) {
  return plan.memory().transient_bytes() + plan.memory().workspace_bytes();
}

Executor::Executor(Setup setup)
    : setup_(std::move(setup)),
      plan_(*setup_.state.plan),
      rank_(*setup_.rank),
      streams_(StreamsFor(plan_, rank_)) {}

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(Setup setup) {
  Transport& host = *setup.rank->host;
  std::unique_ptr<Executor> executor(new Executor(std::move(setup)));
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, executor->BindActors()));
  TROUPE_RETURN_IF_ERROR(
      AgreeOn(host, executor->interpreter_->Connect(executor->plan_, executor->actors_)));
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, executor->StartThreads()));
  return executor;
}

absl::Status Executor::BindActors() {
  Device& device = *rank_.device;
  TROUPE_ASSIGN_OR_RETURN(host_memory_, device.AllocateHost(plan_.memory().host_bytes()));
  TROUPE_ASSIGN_OR_RETURN(faults_, FaultWatch::Create(device));
  TROUPE_ASSIGN_OR_RETURN(running_backup_,
                          RunningBackup::Create(setup_.state, device, kStepsInFlight));
  interpreter_.emplace(rank_, *faults_, plan_.buffer_size());
  PlaceBuffers();
  for (const proto::Actor& actor : plan_.actor()) {
    TROUPE_ASSIGN_OR_RETURN(actors_.emplace_back(),
                            Bind(actor.instruction(), plan_, device, *faults_));
    if (!device.records() || actor.stream() != proto::Actor::COMPUTE) continue;
    const int64_t firings_per_step = actor.per_micro_batch() ? plan_.micro_batches() : 1;
    TROUPE_RETURN_IF_ERROR(
        Annotate(interpreter_->CaptureCudaGraphs(actors_.back(), firings_per_step, workspace()),
                 actor.name()));
  }
  TROUPE_ASSIGN_OR_RETURN(prologue_, Bind(plan_.prologue(), plan_, device, *faults_));
  return absl::OkStatus();
}

void Executor::PlaceBuffers() {
  for (int index = 0; index < plan_.buffer_size(); ++index) {
    const proto::PlannedBuffer& buffer = plan_.buffer(index);
    std::byte* first_slot = setup_.state.buffers[index];
    if (buffer.space() == proto::PlannedBuffer::HOST) {
      first_slot = host_memory_.get() + buffer.offset();
    } else if (buffer.space() == proto::PlannedBuffer::TRANSIENT) {
      first_slot = setup_.scratch + buffer.offset();
    }
    interpreter_->buffer(index) = {first_slot, buffer.bytes(), buffer.slots(),
                                   buffer.per_micro_batch() ? plan_.micro_batches() : 1};
  }
}

std::span<std::byte> Executor::workspace() const {
  return {setup_.scratch + plan_.memory().transient_bytes(),
          static_cast<size_t>(plan_.memory().workspace_bytes())};
}

absl::Status Executor::StartThreads() {
  const auto fire = [this](const Firing& firing) { return Fire(firing); };
  const auto on_failure = [this](const absl::Status& status) {
    // This comes first, because under MPI the process ends in Abort.
    if (steps_.trace != nullptr) steps_.trace->WriteLastFirings(status);
    rank_.device_transport().Abort(status);
  };
  // NCCL is safe with several streams only if all ranks launch its kernels in one order.
  const std::map<int, int> guests = {{proto::Actor::BACKGROUND, proto::Actor::COMMUNICATION}};
  TROUPE_ASSIGN_OR_RETURN(runner_,
                          Runner::Start(ProgramOf(plan_), streams_, {fire, on_failure}, guests));
  waits_ = rank_.diagnostics.Add([this] { return running_ ? runner_->DescribeWaits() : ""; });
  return absl::OkStatus();
}

absl::Status Executor::Fire(const Firing& firing) {
  const proto::Actor& actor = plan_.actor(firing.actor);
  Interpreter::Call call{.stream = streams_[actor.stream()],
                         .settings = steps_.settings,
                         .firing = firing,
                         .feed = &steps_.feed,
                         .wants_stop = setup_.wants_stop ? &setup_.wants_stop : nullptr};
  call.settings.step += firing.step - steps_before_run_;
  const Trace::Scope span(steps_.trace, {firing.actor, call.settings.step, firing.index});
  if (setup_.before_firing) setup_.before_firing(plan_.rank(), actor);
  if (actor.stream() == proto::Actor::COMPUTE) {
    call.workspace = workspace();
    TROUPE_RETURN_IF_ERROR(running_backup_.SaveBefore(firing.step, *call.stream));
    if (std::exchange(prologue_is_due_, false)) {
      TROUPE_RETURN_IF_ERROR(interpreter_->Run(prologue_, call));
    }
  }
  call.trace = steps_.trace;  // Only now, because a trace does not know the prologue's ops.
  return interpreter_->Run(actors_[firing.actor], call);
}

absl::Status Executor::Await(int64_t steps) { return failure_ = runner_->Await(steps); }

Metrics Executor::MetricsOf(int64_t step) const {
  const proto::Operand& report = plan_.report();
  const std::byte* values = interpreter_->buffer(report.buffer()).At({.step = step});
  return {&plan_,
          {reinterpret_cast<const float*>(values + report.offset()),
           static_cast<size_t>(plan_.metric_size())}};
}

absl::Status Executor::Run(Steps steps, const AfterStep& after_step) {
  TROUPE_RETURN_IF_ERROR(failure_);
  steps_ = std::move(steps);
  steps_before_run_ = finished_steps_;
  // Since the last run, the variables may have changed or another plan may have used the scratch.
  prologue_is_due_ = true;
  stopping_ = false;
  running_ = true;
  const absl::Cleanup idle = [this] { running_ = false; };
  int64_t end = finished_steps_ + steps_.count;
  while (finished_steps_ < end) {
    const int64_t step = finished_steps_;
    const int64_t admitted = step + std::min(kStepsInFlight, end - step);
    runner_->Admit(admitted);
    TROUPE_RETURN_IF_ERROR(Await(step + 1));
    ++finished_steps_;
    const Metrics metrics = MetricsOf(step);
    if (metrics.Find("faults") != 0.0) return Recover(step, admitted);
    after_step(steps_.settings.step + step - steps_before_run_, metrics);
    if (metrics.Find("stops") != 0.0) Stop();
    if (stopping_) end = admitted;
  }
  return stopping_ ? absl::CancelledError("stopped on request") : absl::OkStatus();
}

// The step after the faulty one may be running already. It updates nothing either, because the
// fault stays set until it is cleared here.
absl::Status Executor::Recover(int64_t faulty_step, int64_t admitted) {
  absl::Status mine = faults_->StatusAfter(faulty_step);
  TROUPE_RETURN_IF_ERROR(Await(admitted));
  finished_steps_ = admitted;
  Stream& stream = *streams_[proto::Actor::COMPUTE];
  mine.Update(running_backup_.Restore(faulty_step, stream));
  mine.Update(faults_->Clear(stream));
  return AgreeOn(*rank_.host, mine);
}

}  // namespace troupe
