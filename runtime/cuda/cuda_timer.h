#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>

#include "base/status.h"
#include "runtime/cuda/profiled_stream.h"

namespace troupe::cuda {

absl::StatusOr<std::unique_ptr<StreamTimer>> NewCudaTimer(int ordinal, cudaStream_t stream,
                                                          int64_t most_marks);

}  // namespace troupe::cuda
