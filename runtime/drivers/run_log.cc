#include "runtime/drivers/run_log.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/byte_size.h"
#include "job/plan/plan.h"
#include "runtime/cpu/threads.h"

namespace troupe {

void RunLog::EndPhase(std::string_view name) {
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> took = now - std::exchange(phase_start_, now);
  Event(name, absl::StrFormat(" took %.3f s", took.count()));
}

void RunLog::DescribeDevice(const Rank& rank) const {
  const bool apart =
      rank.streams[proto::Actor::COMMUNICATION] != rank.streams[proto::Actor::COMPUTE];
  Event("device: ", rank.device->description(), "; ", rank.sharers.size(),
        rank.sharers.size() == 1 ? " rank uses" : " ranks share", " its memory");
  Event("threads: communication ", apart ? "has its own" : "runs between the kernels",
        "; the process may use cores ", absl::StrJoin(AffinityCores(), ","));
}

void RunLog::DescribePlan(const proto::Plan& plan, const Rank& rank) const {
  Event("plan: ", plan.actor_size(), " actors, ", plan.micro_batches(), " micro-batches, ",
        FormatBytes(PeakBytes(plan)), " at the peak");
  for (const proto::Group& group : plan.group()) {
    Event("communicator of ranks ", absl::StrJoin(group.rank(), ","), ", over ",
          rank.nccl != nullptr ? "NCCL" : "the host's transport");
  }
  for (const int actor : plan.order()) Detail("actor: ", plan.actor(actor).name());
}

}  // namespace troupe
