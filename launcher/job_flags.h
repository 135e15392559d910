// The flags that `run` and `plan` share, which say how a job is laid out, and on what.
#pragma once

#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/kinds/device_kind.h"
#include "job/lower/lower.h"
#include "job/search/strategy.h"

namespace troupe {

// The shared flags, followed by a command's own.
std::vector<std::string> JobFlagsAnd(const std::vector<std::string>& own);

// --ranks, which is 1 unless given.
absl::StatusOr<int> RanksFlag();

// What the job's placements and --device ask for. Nothing means either.
absl::StatusOr<std::optional<DeviceKind>> WantedDevice(const JobFile& file);

// With --threads and --one_op_per_actor.
absl::StatusOr<Target> TargetOn(DeviceKind device);

// For a job with no annotation, without --layout.
enum class DefaultLayout : uint8_t { kDataParallel, kTensorParallel };

// Adds what --layout and the flags that go with it say to `strategy`. It may set `notice`.
absl::StatusOr<Strategy> StrategyFromFlags(const JobFile& file, int ranks, DefaultLayout layout,
                                           const Target& target, Strategy strategy,
                                           std::string& notice);

// Applies --layout and the flags that go with it. What the user should know goes to `notices`,
// unless that is null.
absl::StatusOr<JobFile> LayOut(JobFile file, int ranks, DefaultLayout layout, const Target& target,
                               std::ostream* notices);

// Refuses a plan that takes more than --memory_limit.
absl::Status CheckMemoryLimit(const proto::Plan& plan);

}  // namespace troupe
