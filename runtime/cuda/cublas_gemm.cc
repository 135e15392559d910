// cuBLASLt is fastest with column-major matrices. Seen that way, a row-major matrix is its own
// transpose, so y = a b is computed as y' = b' a', with b as the library's A and a as its B.

#include "runtime/cuda/cublas_gemm.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace troupe::cuda {
namespace {

absl::Status CublasStatus(cublasStatus_t status, const char* action = "describe a product") {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("cuBLASLt cannot ", action, ": ", cublasLtGetStatusString(status)));
}

// `value` must have the type that cublasLt.h gives for the attribute.
template <typename Setter, typename Object, typename Attribute, typename T>
absl::Status Set(Setter setter, Object* object, Attribute attribute, T value) {
  return CublasStatus(setter(object, attribute, static_cast<const void*>(&value), sizeof(T)));
}

// For row-major matrices that are [rows, columns] before any transposition.
absl::StatusOr<std::shared_ptr<cublasLtMatrixLayoutOpaque_t>> NewLayout(
    int64_t rows, int64_t columns, bool transposed, int64_t batch, int64_t stride, DType dtype) {
  if (transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t layout = nullptr;
  TROUPE_RETURN_IF_ERROR(CublasStatus(
      cublasLtMatrixLayoutCreate(&layout, dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_32F,
                                 /*rows=*/columns, /*cols=*/rows, /*ld=*/columns)));
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> owner(layout, cublasLtMatrixLayoutDestroy);
  const auto setter = cublasLtMatrixLayoutSetAttribute;
  TROUPE_RETURN_IF_ERROR(
      Set(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch)));
  TROUPE_RETURN_IF_ERROR(Set(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride));
  return owner;
}

int32_t Operation(bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

}  // namespace

absl::StatusOr<CublasHandle> NewCublasHandle() {
  cublasLtHandle_t handle = nullptr;
  TROUPE_RETURN_IF_ERROR(CublasStatus(cublasLtCreate(&handle), "start"));
  return CublasHandle(handle, cublasLtDestroy);
}

absl::StatusOr<CublasGemm> CublasGemm::Prepare(CublasHandle handle, const Gemm& gemm,
                                               const Settings& settings) {
  if (std::max({gemm.m, gemm.n, gemm.k, gemm.batch}) > std::numeric_limits<int32_t>::max()) {
    return Refusal("cuBLASLt cannot multiply [", gemm.m, ", ", gemm.k, "] by [", gemm.k, ", ",
                   gemm.n, "]: sizes must be below 2^31");
  }
  CublasGemm prepared;
  prepared.handle_ = std::move(handle);
  TROUPE_RETURN_IF_ERROR(prepared.Describe(gemm, settings));
  TROUPE_RETURN_IF_ERROR(prepared.Choose(gemm, settings));
  return prepared;
}

absl::Status CublasGemm::Describe(const Gemm& gemm, const Settings& settings) {
  cublasLtMatmulDesc_t product = nullptr;
  const bool tf32 = settings.tf32 && gemm.factor_dtype == DType::kF32;
  const cublasComputeType_t arithmetic = tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  TROUPE_RETURN_IF_ERROR(CublasStatus(cublasLtMatmulDescCreate(&product, arithmetic, CUDA_R_32F)));
  product_.reset(product, cublasLtMatmulDescDestroy);
  const auto setter = cublasLtMatmulDescSetAttribute;
  TROUPE_RETURN_IF_ERROR(
      Set(setter, product, CUBLASLT_MATMUL_DESC_TRANSA, Operation(gemm.transpose_b)));
  TROUPE_RETURN_IF_ERROR(
      Set(setter, product, CUBLASLT_MATMUL_DESC_TRANSB, Operation(gemm.transpose_a)));
  TROUPE_RETURN_IF_ERROR(Set(setter, product, CUBLASLT_MATMUL_DESC_EPILOGUE,
                             static_cast<uint32_t>(settings.epilogue)));
  has_bias_ = (settings.epilogue & CUBLASLT_EPILOGUE_BIAS) != 0;
  keeps_input_ = (settings.epilogue & CUBLASLT_EPILOGUE_GELU_AUX) == CUBLASLT_EPILOGUE_GELU_AUX;
  if (keeps_input_) {
    TROUPE_RETURN_IF_ERROR(Set(setter, product, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, gemm.n));
  }
  TROUPE_ASSIGN_OR_RETURN(a_, NewLayout(gemm.m, gemm.k, gemm.transpose_a, gemm.batch, gemm.a_stride,
                                        gemm.factor_dtype));
  TROUPE_ASSIGN_OR_RETURN(b_, NewLayout(gemm.k, gemm.n, gemm.transpose_b, gemm.batch, gemm.b_stride,
                                        gemm.factor_dtype));
  TROUPE_ASSIGN_OR_RETURN(
      y_, NewLayout(gemm.m, gemm.n, false, gemm.batch, gemm.y_stride, gemm.result_dtype));
  return absl::OkStatus();
}

absl::Status CublasGemm::Choose(const Gemm& gemm, const Settings& settings) {
  cublasLtMatmulPreferenceOpaque_t preference;
  TROUPE_RETURN_IF_ERROR(CublasStatus(cublasLtMatmulPreferenceInit(&preference)));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    return Set(cublasLtMatmulPreferenceSetAttribute, &preference, attribute, value);
  };
  TROUPE_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                static_cast<uint64_t>(settings.workspace_limit)));
  // When the sum is split, its parts go to the workspace and are added in a fixed order.
  TROUPE_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
  const auto of_factors = static_cast<uint32_t>(settings.alignment);
  const auto of_result = std::max<uint32_t>(of_factors, SizeOf(gemm.result_dtype));
  TROUPE_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, of_factors));
  TROUPE_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, of_factors));
  TROUPE_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, of_result));
  TROUPE_RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, of_result));
  constexpr int kMostOffers = 8;
  offers_.resize(kMostOffers);
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_.get(), product_.get(), b_.get(), a_.get(), y_.get(),
                                     y_.get(), &preference, kMostOffers, offers_.data(), &found);
  choice_ = offers_[0];
  offers_.resize(found);
  const bool none = status == CUBLAS_STATUS_SUCCESS && found == 0;
  return CublasStatus(none ? CUBLAS_STATUS_NOT_SUPPORTED : status, "choose an algorithm");
}

absl::Status CublasGemm::Start(const Operands& operands, cudaStream_t stream) const {
  const auto setter = cublasLtMatmulDescSetAttribute;
  if (has_bias_) {
    TROUPE_RETURN_IF_ERROR(
        Set(setter, product_.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands.bias));
  }
  if (keeps_input_) {
    TROUPE_RETURN_IF_ERROR(Set(setter, product_.get(), CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
                               operands.before_activation));
  }
  const float alpha = 1;
  const float beta = operands.accumulate ? 1 : 0;
  return CublasStatus(
      cublasLtMatmul(handle_.get(), product_.get(), &alpha, operands.b, b_.get(), operands.a,
                     a_.get(), &beta, operands.y, y_.get(), operands.y, y_.get(), &choice_.algo,
                     operands.workspace, choice_.workspaceSize, stream),
      "multiply");
}

}  // namespace troupe::cuda
