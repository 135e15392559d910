#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/drivers/process.h"
#include "runtime/execute/rank.h"

namespace troupe {

// One rank's lines in its process's log, if that has one.
class RunLog {
 public:
  RunLog(const Process& process, int rank) : process_(process), rank_(rank) {}

  template <typename... Parts>
  void Event(const Parts&... parts) const {
    if (process_.log) process_.log(rank_, LogLevel::kEvent, absl::StrCat(parts...));
  }
  template <typename... Parts>
  void Detail(const Parts&... parts) const {
    if (process_.log) process_.log(rank_, LogLevel::kDetail, absl::StrCat(parts...));
  }

  // Says how long it has been since the phase before ended.
  void EndPhase(std::string_view name);
  void DescribeDevice(const Rank& rank) const;
  void DescribePlan(const proto::Plan& plan, const Rank& rank) const;

 private:
  const Process& process_;
  const int rank_;
  std::chrono::steady_clock::time_point phase_start_ = std::chrono::steady_clock::now();
};

}  // namespace troupe
