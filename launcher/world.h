// The processes of one command: those that mpirun started, or this one alone.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "comm/transport.h"
#include "launcher/command.h"

namespace troupe {

class Activity;

using RankMain = std::function<absl::Status(Transport& host)>;

struct World {
  Transport& processes;
  Activity& activity;  // What the control plane sees of this process.
  int ranks = 1;       // A process each, or threads of the only one.

  bool leads() const { return processes.rank() == 0; }
  // Every process calls it.
  absl::Status RunRanks(const RankMain& main) const;
};

// The flags of the control plane and the log, after a command's own.
std::vector<std::string> WithWorldFlags(std::vector<std::string> own);

// Parses the arguments, starts MPI and the control plane, and calls `main`, which returns the same
// status in all processes. Returns the exit status, having said once what went wrong. If a rank is
// lost, the process ends in here.
int LaunchWorld(
    const Command& command, std::span<const std::string> arguments,
    const std::function<absl::Status(const World&, std::span<const std::string> operands)>& main);

}  // namespace troupe
