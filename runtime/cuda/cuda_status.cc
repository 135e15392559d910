#include "runtime/cuda/cuda_status.h"

namespace troupe::cuda {

absl::Status CudaStatus(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return absl::OkStatus();
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat("CUDA cannot ", action, ": ", cudaGetErrorString(error))};
}

absl::Status SelectGpu(int ordinal) { return CudaStatus(cudaSetDevice(ordinal), "select the GPU"); }

}  // namespace troupe::cuda
