#pragma once

#include <memory>
#include <string>

#include "runtime/device/device.h"

namespace troupe {

// Whether this processor multiplies vectors of BF16 faster than those of float32.
bool HasFastBF16();

// A device whose compute stream runs each kernel on `threads` threads: the stream's own, and a
// team that belongs to it. Any number of devices can live in one process. With `multiplies_bf16`,
// attention and convolutions round their factors where the job allows.
absl::StatusOr<std::unique_ptr<Device>> NewCpuDevice(int threads,
                                                     bool multiplies_bf16 = HasFastBF16());

// As in "oneDNN 3.9.1".
std::string CpuLibraryVersion();

}  // namespace troupe
