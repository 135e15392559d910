#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "base/status.h"
#include "runtime/cuda/cudnn_descriptor.h"
#include "runtime/cuda/cudnn_library.h"
#include "runtime/kernels/image_geometry.h"

namespace troupe::cuda {

// One of the three computations of y = conv2d(x, weight). A gradient takes its tensor's place.
struct Convolution : ImageGeometry {
  enum class Result : uint8_t { kY, kX, kWeight };

  Result result = Result::kY;
  DType dtype = DType::kF32;  // Of all three tensors. Sums are float32 either way.
  bool tf32 = false;          // These two are what the job allows.
  bool nondeterministic = false;
  bool accumulate = false;       // Adds to the result.
  bool on_tensor_cores = false;  // No other engine will do.
  int64_t alignment = 0;         // Of every operand, in bytes.
  int64_t workspace_limit = 0;

  std::strong_ordering operator<=>(const Convolution&) const = default;

  Shape x() const { return {samples, channels, height.input, width.input}; }
  Shape weight() const { return {outputs, channels / groups, height.window, width.window}; }
  Shape y() const { return {samples, outputs, height.output, width.output}; }
};

// A convolution by the first engine of cuDNN's heuristics that is as exact and repeatable as
// asked. That depends on the GPU, the library and the arguments of Prepare, never on timing.
class CudnnConvolution {
 public:
  struct Operands {
    const std::byte* x;
    const std::byte* weight;
    const std::byte* y;
    void* workspace;  // workspace_bytes(), at a multiple of kBufferAlignment.
  };

  // No operand is empty. Not found, if no engine will do.
  static absl::StatusOr<CudnnConvolution> Prepare(CudnnHandle handle,
                                                  const Convolution& convolution);

  int64_t workspace_bytes() const { return workspace_bytes_; }
  absl::Status Start(const Operands& operands, cudaStream_t stream) const;

 private:
  CudnnConvolution(CudnnHandle handle, CudnnDescriptor plan, int64_t workspace_bytes)
      : handle_(std::move(handle)), plan_(std::move(plan)), workspace_bytes_(workspace_bytes) {}

  CudnnHandle handle_;
  CudnnDescriptor plan_;
  int64_t workspace_bytes_;
};

}  // namespace troupe::cuda
