// Ranks. Each runs the same program, and makes its calls on global tensors in the same order. A
// thread that `launch` did not start is the only rank of a world of its own.
#pragma once

#include <cstdint>
#include <functional>

#include "base/status.h"

namespace troupe::api {

struct LaunchOptions {
  int ranks = 1;    // As threads of this process. Under mpirun, each process is a rank instead.
  int threads = 0;  // That each CPU rank computes with. 0: its share of the cores.
};

// Runs `main` on every rank, and returns the first failure. A rank that fails ends the others'
// waits. Under mpirun a process can call it only once.
absl::Status launch(const LaunchOptions& options, const std::function<absl::Status()>& main);

int rank();
int world_size();

// Restarts this rank's random numbers. All ranks must give one seed; without a call it is 0.
void manual_seed(uint64_t seed);

}  // namespace troupe::api
