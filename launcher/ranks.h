// Starts the ranks of a command: one in each process under mpirun, and threads otherwise.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "base/status.h"
#include "comm/transport.h"
#include "job/job_file.h"
#include "launcher/command.h"
#include "launcher/job_flags.h"
#include "runtime/options.pb.h"
#include "runtime/run.h"

namespace troupe {

// What a process has worked out before its ranks start.
struct Launched {
  JobFile file;  // With its layout.
  int ranks = 1;
  Target target;
  proto::RunOptions options;  // Those that all such commands have: data_dir, load and threads.
  Process process;
};

using RankMain = std::function<absl::Status(Transport& host)>;
// Called once in each process. The result may refer to `launched`.
using PrepareRanks = std::function<absl::StatusOr<RankMain>(Launched& launched)>;

// Returns the exit status, having said once what went wrong.
int LaunchRanks(const Command& command, std::span<const std::string> arguments,
                DefaultLayout layout, const PrepareRanks& prepare);

}  // namespace troupe
