#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/report/hardware.h"
#include "job/search/mesh.h"

namespace troupe {

// The first, the third and the last are as in job/job.proto. kInterleaved is the default there,
// with two chunks on each stage.
enum class PipelineSchedule : uint8_t { kOneFOneB, kInterleaved, kZeroBubble, kAuto };

// Reads what --schedule takes.
absl::StatusOr<PipelineSchedule> ParseSchedule(std::string_view text);

// How to spread a job over ranks and time. What is unset stays as the job has it.
struct Strategy {
  std::optional<Mesh> mesh;
  std::optional<int> zero;
  std::optional<int64_t> micro_batches;
  std::optional<bool> recompute;
  bool only_cheap = false;  // With `recompute`: only norms, activations and the like.
  std::optional<PipelineSchedule> schedule;
  // On each stage. With kZeroBubble they lie in a V, and otherwise they go round the stages.
  std::optional<int> chunks;
  std::optional<int64_t> memory_limit;  // For the schedule.
  std::optional<proto::Hardware> hardware;
};

// The job with the strategy written into it. A mesh must be one that the job accepts.
// `hardware` serves unless the strategy has its own. `like`, unless null, has the same variables
// and this strategy, and they are to lie as they do there.
absl::StatusOr<JobFile> WithStrategy(JobFile file, const Strategy& strategy,
                                     const Hardware& hardware, const proto::Job* like = nullptr);

// As the flags that select it.
std::string ToString(const Strategy& strategy);

}  // namespace troupe
