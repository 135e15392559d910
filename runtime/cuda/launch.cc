#include "runtime/cuda/launch.h"

#include <algorithm>
#include <memory>

#include "base/buffer.h"
#include "runtime/cuda/cuda_status.h"

namespace troupe::cuda {

absl::Status FillWithZeros(Stream& stream, void* data, int64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return CudaStatus(cudaMemsetAsync(data, 0, bytes, NativeStream(stream)), "clear memory");
}

absl::Status UntypedGpuFunction::Start(Stream& stream, int64_t blocks, void** arguments) const {
  constexpr int64_t kMaxBlocks = 1 << 20;
  if (blocks == 0) return absl::OkStatus();
  TROUPE_RETURN_IF_ERROR(CudaStatus(load_error_, "load a kernel (see TROUPE_CUDA_TARGETS)"));
  const dim3 grid(static_cast<unsigned>(std::min(blocks, kMaxBlocks)));
  return CudaStatus(
      cudaLaunchKernel(function_, grid, dim3(kBlockThreads), arguments, 0, NativeStream(stream)),
      "launch a kernel");
}

absl::StatusOr<void*> TakeScratch(std::span<std::byte>& workspace, int64_t bytes) {
  if (bytes == 0) return nullptr;
  void* start = workspace.data();
  size_t space = workspace.size();
  if (std::align(kBufferAlignment, bytes, start, space) == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a kernel needs ", bytes, " bytes of workspace, but ", workspace.size(), " are left"));
  }
  workspace = workspace.last(space - bytes);
  return start;
}

}  // namespace troupe::cuda
