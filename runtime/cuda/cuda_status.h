#pragma once

#include <cuda_runtime_api.h>

#include "base/status.h"

namespace troupe::cuda {

// `action` completes "cannot ...", as in "record an event".
absl::Status CudaStatus(cudaError_t error, const char* action);

// CUDA keeps a current GPU for each thread. Every entry to a device, stream, event or kernel calls
// this first, which costs little and lets any thread serve any GPU.
absl::Status SelectGpu(int ordinal);

}  // namespace troupe::cuda
