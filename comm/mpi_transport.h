#pragma once

#include <memory>
#include <string>

#include "comm/transport.h"

namespace troupe {

// As in "Open MPI v5.0.8". MPI need not have been initialised.
std::string MpiVersion();

// Whether mpirun, or another launcher that speaks PMIx or PMI, started this process.
bool LaunchedByMpi();

// Initialises MPI, which a process can do only once, and moves host memory with it. Destroy the
// transport on the thread that made it: that finalises MPI, and so waits for all other ranks.
absl::StatusOr<std::unique_ptr<Transport>> NewMpiTransport();

}  // namespace troupe
