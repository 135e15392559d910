#pragma once

#include <memory>

#include "comm/transport.h"

namespace troupe {

// Whether mpirun, or another launcher that speaks PMIx or PMI, started this process.
bool LaunchedByMpi();

// Initialises MPI, which a process can do only once, and moves host memory with it. Destroy the
// transport on the thread that made it: that finalises MPI, and so waits for all other ranks.
absl::StatusOr<std::unique_ptr<Transport>> NewMpiTransport();

}  // namespace troupe
