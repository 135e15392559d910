#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/report/hardware.h"
#include "job/search/mesh.h"

namespace troupe {

// How to spread a job over ranks and time. What is unset stays as the job has it.
struct Strategy {
  std::optional<Mesh> mesh;
  std::optional<int> zero;
  std::optional<int64_t> micro_batches;
  std::optional<bool> recompute;
};

// The job with the strategy written into it. A mesh must be one that the job accepts.
// `like`, unless null, has the same variables and this strategy, and they are to lie as they do
// there.
absl::StatusOr<JobFile> WithStrategy(JobFile file, const Strategy& strategy,
                                     const Hardware& hardware, const proto::Job* like = nullptr);

// As the flags that select it.
std::string ToString(const Strategy& strategy);

}  // namespace troupe
