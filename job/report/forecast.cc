#include "job/report/forecast.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "job/compile.h"
#include "job/plan/plan.h"
#include "job/report/rank_classes.h"
#include "job/report/simulate.h"

namespace troupe {

const proto::Plan& Forecast::FullestPlan() const {
  return *std::ranges::max_element(plans, {}, PeakBytes);
}

absl::StatusOr<Forecast> MakeForecast(JobFile file, int ranks, Target target, PlanDetail detail,
                                      const KernelCounter& count_kernels) {
  TROUPE_ASSIGN_OR_RETURN(Graph graph, CompileStep(file, ranks, target));
  // Lowering reads no op of the job. Clearing the list would keep its elements for reuse.
  google::protobuf::RepeatedPtrField<proto::Op>().Swap(file.job.mutable_op());
  Forecast forecast{.classes = RankClasses(graph), .hardware = HardwareOf(file.job, target.device)};
  for (const std::vector<int>& members : forecast.classes) {
    target.rank = members[0];
    const bool is_last = &members == &forecast.classes.back();
    TROUPE_ASSIGN_OR_RETURN(forecast.plans.emplace_back(),
                            is_last ? Lower(std::exchange(graph, {}), file.job, target)
                                    : Lower(graph, file.job, target));
    if (count_kernels && forecast.plans.size() == 1)
      forecast.kernels = count_kernels(forecast.plans[0], target.device);
    if (detail != PlanDetail::kWhole) Summarize(forecast.hardware, forecast.plans.back());
  }
  const bool overlaps = target.device == DeviceKind::kCuda;
  TROUPE_ASSIGN_OR_RETURN(const SimulatedStep step,
                          Simulate(forecast.plans, forecast.hardware, overlaps));
  forecast.step_seconds = step.seconds;
  if (detail == PlanDetail::kStepAndMemory) return forecast;

  // This run is also the stricter test for stalls, because nothing overlaps in it.
  Hardware instant = forecast.hardware;
  instant.link_bytes = instant.network_bytes = std::numeric_limits<double>::infinity();
  instant.collective_seconds = instant.hop_seconds = 0;
  TROUPE_ASSIGN_OR_RETURN(const SimulatedStep ideal, Simulate(forecast.plans, instant, false));
  double busy = 0;
  for (size_t index = 0; index < forecast.classes.size(); ++index) {
    busy += ideal.compute_seconds[index] * static_cast<double>(forecast.classes[index].size());
  }
  forecast.bubble = std::max(0.0, 1 - busy / (ranks * ideal.seconds));
  return forecast;
}

int64_t SentBytes(const proto::Plan& plan) {
  // Exact up to 2^53, and a job far too large for any device cannot overflow it.
  double bytes = 0;
  ForEachCollective(plan, [&](const proto::Collective& collective, int64_t times) {
    bytes += static_cast<double>(times) * static_cast<double>(collective.sent_bytes());
  });
  return static_cast<int64_t>(std::min(bytes, 0x1p62));
}

}  // namespace troupe
