#pragma once

#include <cublasLt.h>

#include <cstdint>
#include <memory>

#include "base/status.h"
#include "runtime/kernels/matmul_plan.h"

namespace troupe::cuda {

using CublasHandle = std::shared_ptr<cublasLtContext>;

// For the current GPU.
absl::StatusOr<CublasHandle> NewCublasHandle();

// A batch of products in full float32, by the first algorithm that cuBLASLt's heuristic offers.
// That choice depends on the GPU, the library and the arguments of Prepare, and never on timing.
class CublasGemm {
 public:
  struct Operands {
    const float* a;
    const float* b;
    float* y;
    bool accumulate;
    void* workspace;  // workspace_bytes(), at a multiple of kBufferAlignment.
  };

  // Every pointer to a, b and y will be a multiple of `alignment` bytes.
  static absl::StatusOr<CublasGemm> Prepare(CublasHandle handle, const Gemm& gemm,
                                            uint32_t alignment, uint64_t workspace_limit);

  int64_t workspace_bytes() const { return static_cast<int64_t>(choice_.workspaceSize); }
  absl::Status Start(const Operands& operands, cudaStream_t stream) const;

 private:
  CublasGemm() = default;

  absl::Status Describe(const Gemm& gemm);
  absl::Status Choose(uint32_t alignment, uint64_t workspace_limit);

  CublasHandle handle_;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> product_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> a_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> b_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> y_;
  cublasLtMatmulHeuristicResult_t choice_ = {};
};

}  // namespace troupe::cuda
