// Runs programs from a test, alone or under the environment's mpirun.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace troupe {

struct ProcessResult {
  // As a shell reports it: 124 after the time limit, and 128 plus the number of a fatal signal.
  int exit_status = 0;
  std::string output;
  std::string errors;
};

// The command inherits the test's environment, with what MPI needs added and the variables through
// which Bazel talks to a test removed.
ProcessResult RunProcess(const std::vector<std::string>& command,
                         std::chrono::seconds limit = std::chrono::seconds(120));

// The command that runs `command` on that many ranks of this host, whatever its number of cores.
std::vector<std::string> UnderMpirun(int ranks, const std::vector<std::string>& command);

}  // namespace troupe
