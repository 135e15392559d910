#pragma once

#include <memory>
#include <string>

#include "comm/transport.h"

namespace troupe {

// Of the host's library, as in "Open MPI v5.0.8", or "no Open MPI". It need not be initialised.
std::string MpiVersion();

// Whether mpirun, or another launcher that speaks PMIx or PMI, started this process.
bool LaunchedByMpi();

// Loads and initialises MPI, which a process can do only once, and moves host memory with it.
// Destroy the transport on the thread that made it: that finalises MPI, and so waits for all other
// ranks.
absl::StatusOr<std::unique_ptr<Transport>> NewMpiTransport();

}  // namespace troupe
