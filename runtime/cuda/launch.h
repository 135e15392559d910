// How host code starts work on a GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/status.h"
#include "base/stream.h"

namespace troupe::cuda {

// Every block of every kernel is a line of this many threads.
inline constexpr int kBlockThreads = 256;

inline cudaStream_t NativeStream(Stream& stream) {
  return static_cast<cudaStream_t>(stream.native_handle());
}

absl::Status FillWithZeros(Stream& stream, void* data, int64_t bytes);

inline bool IsAligned(const void* data, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

// The part of GpuFunction that does not depend on its parameters.
class UntypedGpuFunction {
 public:
  UntypedGpuFunction(const void* function, cudaError_t load_error)
      : function_(function), load_error_(load_error) {}
  absl::Status Start(Stream& stream, int64_t blocks, void** arguments) const;

 private:
  const void* function_;
  cudaError_t load_error_;
};

// A __global__ function, loaded on the current GPU. CUDA would otherwise load it at its first
// launch, and loading may wait for a running collective whose peer waits for this rank.
template <typename... Parameters>
class GpuFunction {
 public:
  explicit GpuFunction(void (*function)(Parameters...))
      : function_(reinterpret_cast<const void*>(function), Load(function)) {}

  // Does nothing for 0 blocks. The grid may be smaller than asked, so the function must walk its
  // work with ForEachBlock.
  absl::Status Start(Stream& stream, int64_t blocks, Parameters... arguments) const {
    std::array<void*, sizeof...(Parameters)> addresses = {static_cast<void*>(&arguments)...};
    return function_.Start(stream, blocks, addresses.data());
  }

 private:
  static cudaError_t Load(void (*function)(Parameters...)) {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, function);
  }

  UntypedGpuFunction function_;
};

// Cuts `bytes` off the front of a launch's workspace, at a multiple of kBufferAlignment.
absl::StatusOr<void*> TakeScratch(std::span<std::byte>& workspace, int64_t bytes);

}  // namespace troupe::cuda
