// Ranks. Each runs the same program, and makes its calls on global tensors in the same order. A
// thread that `launch` did not start is the only rank of a world of its own.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "base/status.h"

namespace troupe::api {

struct LaunchOptions {
  int ranks = 1;    // As threads of this process. Under mpirun, each process is a rank instead.
  int threads = 0;  // That each CPU rank computes with. 0: its share of the cores.
  // Under mpirun, as the flags of `troupe run`: the seconds after which a lost rank, or ranks that
  // all wait for one another, end every process with a report. 0: never.
  double stall_timeout = 60;
  std::string control_interface;
};

// Runs `main` on every rank. A rank that fails ends the others' waits, and the result is its error.
// Under mpirun a process can call this only once. MPI's waits cannot be ended, so there a failure
// of one of several ranks is printed, and all processes exit with status 1.
absl::Status launch(const LaunchOptions& options, const std::function<absl::Status()>& main);

int rank();
int world_size();

// Restarts this rank's random numbers. All ranks must give one seed; without a call it is 0.
void manual_seed(uint64_t seed);

}  // namespace troupe::api
