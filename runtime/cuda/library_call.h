// What calls to cuBLASLt and to cuDNN have in common.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>

#include "absl/functional/function_ref.h"
#include "base/buffer.h"
#include "base/status.h"
#include "runtime/cuda/families.h"

namespace troupe::cuda {

// What is sure to be left of a launch's workspace once its start is aligned.
inline constexpr int64_t kLibraryWorkspaceBytes = kWorkspaceBytes - kBufferAlignment;

// What the fastest algorithms need. Launches promise only an element's alignment.
inline constexpr int kVectorAlignment = 16;
bool AreVectorAligned(std::initializer_list<const void*> operands);

// The libraries refuse empty operands, so this stands in for them.
std::unique_ptr<Kernel> NewZeros(const Operand& output);

// A library loads a kernel at its first use, which must not be inside a step (see GpuFunction).
// Capturing a call in a graph loads its kernels and runs nothing, so the operands need not exist.
class Rehearsal {
 public:
  static absl::StatusOr<Rehearsal> Create(int ordinal);

  // An address on the GPU that is a multiple of `alignment`, and of nothing larger.
  float* Placeholder(int64_t alignment) const {
    return reinterpret_cast<float*>(placeholder_.get() + alignment);
  }
  void* Workspace() const { return placeholder_.get(); }

  // A call that cannot be rehearsed is no error: its first launch loads it, or says why it cannot.
  void Load(absl::FunctionRef<absl::Status(cudaStream_t)> call) const;

 private:
  Rehearsal() = default;

  int ordinal_ = 0;
  Buffer placeholder_;
};

}  // namespace troupe::cuda
