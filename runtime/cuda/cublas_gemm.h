#pragma once

#include <cublasLt.h>

#include <compare>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/status.h"
#include "runtime/kernels/matmul_plan.h"

namespace troupe::cuda {

using CublasHandle = std::shared_ptr<cublasLtContext>;

// For the current GPU.
absl::StatusOr<CublasHandle> NewCublasHandle();

// A batch of products with float32 sums, by one of the algorithms that cuBLASLt's heuristic
// offers. Those depend on the GPU, the library and the arguments of Prepare, and never on timing.
class CublasGemm {
 public:
  struct Settings {
    bool tf32 = false;
    int64_t alignment = 0;  // Of every operand, in bytes.
    int64_t workspace_limit = 0;
    cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;

    std::strong_ordering operator<=>(const Settings&) const = default;
  };
  struct Operands {
    const void* a;
    const void* b;
    void* y;
    bool accumulate;
    void* workspace;  // workspace_bytes(), at a multiple of kBufferAlignment.
    // Read only for an epilogue that has them. Both have y's dtype.
    const void* bias = nullptr;
    void* before_activation = nullptr;
  };

  static absl::StatusOr<CublasGemm> Prepare(CublasHandle handle, const Gemm& gemm,
                                            const Settings& settings);

  // It starts with the first, which the heuristic expects to be the fastest.
  int algorithms() const { return static_cast<int>(offers_.size()); }
  void Select(int algorithm) { choice_ = offers_[algorithm]; }

  int64_t workspace_bytes() const { return static_cast<int64_t>(choice_.workspaceSize); }
  absl::Status Start(const Operands& operands, cudaStream_t stream) const;

 private:
  CublasGemm() = default;

  absl::Status Describe(const Gemm& gemm, const Settings& settings);
  absl::Status Choose(const Gemm& gemm, const Settings& settings);

  CublasHandle handle_;
  bool has_bias_ = false;
  bool keeps_input_ = false;  // Of the activation.
  std::shared_ptr<cublasLtMatmulDescOpaque_t> product_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> a_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> b_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> y_;
  std::vector<cublasLtMatmulHeuristicResult_t> offers_;
  cublasLtMatmulHeuristicResult_t choice_ = {};
};

}  // namespace troupe::cuda
