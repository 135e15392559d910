#pragma once

#include <memory>
#include <string>

#include "runtime/device/device.h"

namespace troupe {

// A device whose compute stream runs each kernel on `threads` threads: the stream's own, and an
// OpenMP team that belongs to it. Any number of devices can live in one process.
absl::StatusOr<std::unique_ptr<Device>> NewCpuDevice(int threads);

// As in "oneDNN 3.9.1".
std::string CpuLibraryVersion();

}  // namespace troupe
