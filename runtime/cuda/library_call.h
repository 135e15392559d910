// What calls to cuBLASLt and to cuDNN have in common.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/buffer.h"
#include "base/status.h"
#include "runtime/cuda/fallbacks.h"
#include "runtime/cuda/families.h"

namespace troupe::cuda {

// What the fastest algorithms need. Launches promise only an element's alignment.
inline constexpr int kVectorAlignment = 16;
bool AreVectorAligned(std::initializer_list<const void*> operands);

// The libraries refuse empty operands, so this stands in for them.
std::unique_ptr<Kernel> NewZeros(const Operand& output);

inline int64_t WorkspaceOf(const KernelSpec& spec) {
  return spec.workspace_bytes.value_or(kWorkspaceBytes);
}

// Cuts `total` into `count` consecutive runs whose lengths differ by at most one, so that the last
// slice of an op is not left too small to fill the GPU.
struct Run {
  int64_t first = 0;
  int64_t length = 0;
};
std::vector<Run> EvenRuns(int64_t total, int64_t count);

// One GPU, as the kernels that call libraries see it.
class LibraryContext {
 public:
  // For GPU `ordinal`, which has that many multiprocessors.
  static absl::StatusOr<std::shared_ptr<LibraryContext>> Create(int ordinal, int multiprocessors);

  int ordinal() const { return ordinal_; }
  Fallbacks& fallbacks() { return fallbacks_; }
  // For an op that is cut into slices of `tiles` thread blocks each: a fallback, if so few leave
  // multiprocessors idle.
  absl::Status NoteIfSlicesAreSmall(std::string_view op, int64_t tiles);

  // A library loads a kernel at its first use, which must not be inside a step (see GpuFunction).
  // This captures a call in a CUDA graph, which loads its kernels and runs nothing. A call that
  // cannot be captured is no error: its first launch loads it, or says why it cannot.
  void Preload(absl::FunctionRef<absl::Status(cudaStream_t)> call) const;
  // For the operands of such a call: an address on the GPU that is a multiple of `alignment`, and
  // of nothing larger.
  std::byte* Placeholder(int64_t alignment) const {
    return placeholder_.get() + alignment % kBufferAlignment;
  }

 private:
  int ordinal_ = 0;
  int multiprocessors_ = 0;
  Buffer placeholder_;
  Fallbacks fallbacks_;
};

// Each adds kernels for the current GPU.
absl::Status AddMatmulKernels(KernelTable& table, std::shared_ptr<LibraryContext> context);
void AddCudnnKernels(KernelTable& table, std::shared_ptr<LibraryContext> context);

}  // namespace troupe::cuda
