// Takes a job from its file and the flags to running ranks.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/status.h"
#include "job/format/job_file.h"
#include "launcher/command.h"
#include "launcher/job_flags.h"
#include "launcher/world.h"
#include "runtime/drivers/run.h"
#include "runtime/options.pb.h"

namespace troupe {

// What a process has worked out before its ranks start.
struct Launched {
  JobFile file;  // With its layout.
  int ranks = 1;
  Target target;
  proto::RunOptions options;  // Those that all such commands have: data_dir, load and threads.
  Process process;
};

// Called once in each process. The result may refer to `launched`.
using PrepareRanks = std::function<absl::StatusOr<RankMain>(Launched& launched)>;

// Runs any number of jobs, one after another.
class Launcher {
 public:
  explicit Launcher(const World& world) : world_(world) {}

  // Every process calls it, also one that could not read its job. `process` needs no `cuda`.
  // There is no job when a script will send its own.
  absl::Status Run(absl::StatusOr<std::optional<JobFile>> written, DefaultLayout layout,
                   Process process, const PrepareRanks& prepare);

 private:
  absl::Status OpenCuda(std::optional<DeviceKind> wanted, Process& process);
  absl::Status ApplyFlags(std::optional<JobFile> written, DefaultLayout layout, Launched& launched);

  const World& world_;
  std::optional<absl::StatusOr<std::unique_ptr<CudaBackend>>> cuda_;  // Loaded at first use.
};

// Runs the one job that the arguments name. Returns the exit status, as LaunchWorld does. A stop
// while the layout is being chosen is no failure.
int LaunchRanks(const Command& command, std::span<const std::string> arguments,
                DefaultLayout layout, const PrepareRanks& prepare,
                const std::atomic<bool>* stop = nullptr);

}  // namespace troupe
