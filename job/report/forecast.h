#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/lower/lower.h"
#include "job/plan/plan.pb.h"
#include "job/report/hardware.h"

namespace troupe {

// All of a step's kernels of one kind; see runtime/kernels/kernel_cost.h.
struct KernelTally {
  std::string kind;
  bool library = false;
  bool tensor_cores = false;
  int64_t launches = 0;
  double bytes = 0;  // A job far too large for any device cannot overflow it.
};

// What a run of a job will do on every rank, worked out with no device and no data.
struct Forecast {
  std::vector<std::vector<int>> classes;  // Of ranks that are alike. Rank 0 leads the first.
  std::vector<proto::Plan> plans;         // Of each class's first rank.
  Hardware hardware;
  double step_seconds = 0;
  // The share of the step that ranks would sit idle even if communication took no time.
  double bubble = 0;
  std::vector<KernelTally> kernels;  // Of rank 0, if they were counted.

  const proto::Plan& FullestPlan() const;
};

// A report needs only summaries of the plans, which take far less memory; see Summarize. A
// search does not need the bubble either, which takes a second simulation.
enum class PlanDetail : uint8_t { kWhole, kSummary, kStepAndMemory };

// Only the runtime knows how its kernels work.
using KernelCounter = std::function<std::vector<KernelTally>(const proto::Plan&, DeviceKind)>;

// Also refuses a plan that could stall. `target.rank` is not used.
absl::StatusOr<Forecast> MakeForecast(JobFile file, int ranks, Target target,
                                      PlanDetail detail = PlanDetail::kWhole,
                                      const KernelCounter& count_kernels = nullptr);

// What the rank sends in one step.
int64_t SentBytes(const proto::Plan& plan);

}  // namespace troupe
