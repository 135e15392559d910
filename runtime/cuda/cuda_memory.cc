#include "runtime/cuda/cuda_memory.h"

#include <algorithm>
#include <cstring>

#include "runtime/cuda/cuda_status.h"
#include "runtime/cuda/cuda_stream.h"
#include "runtime/cuda/launch.h"

namespace troupe::cuda {
namespace {

template <typename Allocate>
absl::StatusOr<Buffer> NewBuffer(int ordinal, int64_t bytes, Allocate allocate,
                                 cudaError_t (*release)(void*)) {
  TROUPE_RETURN_IF_ERROR(SelectGpu(ordinal));
  void* data = nullptr;
  TROUPE_RETURN_IF_ERROR(CudaStatus(allocate(&data, std::max<int64_t>(bytes, 1)),
                                    absl::StrCat("allocate ", bytes, " bytes").c_str()));
  return Buffer(static_cast<std::byte*>(data), [=](std::byte* owned) {
    if (SelectGpu(ordinal).ok()) release(owned);
  });
}

}  // namespace

absl::StatusOr<Buffer> AllocateOnGpu(int ordinal, int64_t bytes) {
  TROUPE_ASSIGN_OR_RETURN(Buffer buffer, NewBuffer(ordinal, bytes, cudaMalloc, cudaFree));
  // cudaMemset would return early, and our streams do not wait for the default one.
  TROUPE_ASSIGN_OR_RETURN(const auto stream, NewCudaStream(ordinal, Device::StreamRole::kCompute));
  TROUPE_RETURN_IF_ERROR(FillWithZeros(*stream, buffer.get(), bytes));
  TROUPE_RETURN_IF_ERROR(stream->Synchronize());
  return buffer;
}

absl::StatusOr<Buffer> UploadToGpu(int ordinal, std::span<const std::byte> values) {
  TROUPE_ASSIGN_OR_RETURN(Buffer buffer,
                          NewBuffer(ordinal, std::ssize(values), cudaMalloc, cudaFree));
  TROUPE_ASSIGN_OR_RETURN(const auto stream, NewCudaStream(ordinal, Device::StreamRole::kTransfer));
  TROUPE_RETURN_IF_ERROR(stream->Copy(buffer.get(), values.data(), std::ssize(values)));
  TROUPE_RETURN_IF_ERROR(stream->Synchronize());
  return buffer;
}

absl::StatusOr<Buffer> AllocatePinned(int ordinal, int64_t bytes) {
  const auto allocate = [](void** data, size_t size) {
    return cudaHostAlloc(data, size, cudaHostAllocPortable);
  };
  TROUPE_ASSIGN_OR_RETURN(Buffer buffer, NewBuffer(ordinal, bytes, allocate, cudaFreeHost));
  std::memset(buffer.get(), 0, bytes);
  return buffer;
}

}  // namespace troupe::cuda
