#include "runtime/executor.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "comm/host_collectives.h"
#include "job/plan/plan.h"

namespace troupe {
namespace {

// The host queues the next step while the device works on this one.
constexpr int64_t kStepsInFlight = 2;

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(const BoundPlan::Setup& setup) {
  Transport& host = *setup.rank->host;
  std::unique_ptr<Executor> executor(new Executor(setup));
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, executor->bound_.Bind()));
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, executor->bound_.Connect()));
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, executor->Start()));
  return executor;
}

absl::Status Executor::Start() {
  TROUPE_ASSIGN_OR_RETURN(runner_,
                          Runner::Start(ProgramOf(plan_), bound_.streams(), bound_.Callbacks()));
  waits_ = rank_.diagnostics.Add([this] { return running_ ? runner_->DescribeWaits() : ""; });
  return absl::OkStatus();
}

absl::Status Executor::Run(int64_t count, const std::function<void(int64_t)>& after_step) {
  int64_t end = finished_steps_ + count;
  bound_.Reopen();
  stopping_ = false;
  running_ = true;
  const absl::Cleanup idle = [this] { running_ = false; };
  while (finished_steps_ < end) {
    const int64_t step = finished_steps_;
    const int64_t admitted = step + std::min(kStepsInFlight, end - step);
    runner_->Admit(admitted);
    TROUPE_RETURN_IF_ERROR(runner_->Await(step + 1));
    ++finished_steps_;
    if (Metric("faults") != 0) {
      const absl::Status mine = bound_.faults().StatusAfter(step);
      TROUPE_RETURN_IF_ERROR(runner_->Await(admitted));
      return AgreeOn(*rank_.host, mine);
    }
    after_step(first_step_ + step);
    if (Metric("stops") != 0) Stop();
    if (stopping_) end = admitted;
  }
  return stopping_ ? absl::CancelledError("stopped on request") : absl::OkStatus();
}

std::span<const float> Executor::Metrics() const {
  return {bound_.ReportOf(finished_steps_ - 1), static_cast<size_t>(plan_.metric_size())};
}

bool Executor::HasMetric(std::string_view name) const {
  return std::ranges::find(plan_.metric(), name) != plan_.metric().end();
}

double Executor::Metric(std::string_view name) const {
  return Metrics()[std::ranges::find(plan_.metric(), name) - plan_.metric().begin()];
}

}  // namespace troupe
