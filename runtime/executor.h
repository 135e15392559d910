#pragma once

#include <cstdint>
#include <functional>
#include <memory>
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
  // it ends, while the next is already running. After a fault, all ranks return the same error.
  absl::Status Run(int64_t count, const std::function<void(int64_t step)>& after_step);

  // For `after_step`: a metric of that step.
  bool HasMetric(std::string_view name) const;
  double Metric(std::string_view name) const;

 private:
  explicit Executor(const BoundPlan::Setup& setup)
      : plan_(*setup.plan), rank_(*setup.rank), bound_(setup) {}
  absl::Status Start();

  const proto::Plan& plan_;
  Rank& rank_;
  BoundPlan bound_;
  int64_t finished_steps_ = 0;
  std::unique_ptr<Runner> runner_;  // Last, so that its threads stop first.
};

}  // namespace troupe
