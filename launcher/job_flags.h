// The flags that `run` and `plan` share, which say how a job is laid out, and on what.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/kinds/device_kind.h"
#include "job/lower/lower.h"
#include "job/search/auto_strategy.h"
#include "job/search/strategy.h"
#include "runtime/drivers/process.h"

namespace troupe {

// The shared flags, followed by a command's own.
std::vector<std::string> JobFlagsAnd(const std::vector<std::string>& own);

// --ranks, which is 1 unless given.
absl::StatusOr<int> RanksFlag();

// What the job's placements and --device ask for. Nothing means either.
absl::StatusOr<std::optional<DeviceKind>> WantedDevice(const JobFile& file);

// What --hardware names, if it is given.
absl::StatusOr<std::optional<proto::Hardware>> HardwareFlag();

// With --threads and --one_op_per_actor.
absl::StatusOr<Target> TargetOn(DeviceKind device);

// For a job with no annotation, without --layout.
enum class DefaultLayout : uint8_t { kDataParallel, kTensorParallel };

// Adds what --layout and the flags that go with it say to `strategy`. It may set `notice`.
absl::StatusOr<Strategy> StrategyFromFlags(const JobFile& file, int ranks, DefaultLayout layout,
                                           const Target& target, Strategy strategy,
                                           const SearchObserver& observer, std::string& notice);

// Shows a search's progress as the process's notices, and stops it when that is asked to stop.
SearchObserver ObserverOf(const Process& process);

// Applies --layout and the flags that go with it. What the user should know goes to the process.
absl::StatusOr<JobFile> LayOut(JobFile file, int ranks, DefaultLayout layout, const Target& target,
                               const Process& process);

// Refuses a plan that takes more than --memory_limit.
absl::Status CheckMemoryLimit(const proto::Plan& plan);

}  // namespace troupe
