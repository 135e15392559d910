#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "actor/runner.h"
#include "base/status.h"
#include "runtime/bound_plan.h"

namespace troupe {

// Runs a Plan step after step.
class Executor {
 public:
  // Every rank calls it, and all fail together.
  static absl::StatusOr<std::unique_ptr<Executor>> Create(const BoundPlan::Setup& setup);

  // Every rank calls it. Runs `count` more steps, and calls `after_step` with each one's number as
  // it ends, while the next is already running. After a fault, all ranks return the same error. If
  // one wants to stop, all finish the same step and return kCancelled.
  absl::Status Run(int64_t count, const std::function<void(int64_t step)>& after_step);

  // For `after_step`: the metrics of that step, which are the same on all ranks.
  std::span<const float> Metrics() const;
  bool HasMetric(std::string_view name) const;
  double Metric(std::string_view name) const;
  // For `after_step`, on all ranks at once: starts no further step.
  void Stop() { stopping_ = true; }

 private:
  explicit Executor(const BoundPlan::Setup& setup)
      : plan_(*setup.plan), rank_(*setup.rank), first_step_(setup.first_step), bound_(setup) {}
  absl::Status Start();

  const proto::Plan& plan_;
  Rank& rank_;
  const int64_t first_step_;
  BoundPlan bound_;
  int64_t finished_steps_ = 0;
  bool stopping_ = false;
  std::atomic<bool> running_ = false;
  std::unique_ptr<Runner> runner_;  // After what its threads use, so that they stop first.
  Diagnostics::Registration waits_;
};

}  // namespace troupe
