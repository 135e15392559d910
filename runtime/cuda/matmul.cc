#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/cuda/cublas_gemm.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/library_call.h"
#include "runtime/kernels/chain_plan.h"
#include "runtime/kernels/matmul_plan.h"
#include "runtime/kernels/reals.h"

namespace troupe::cuda {
namespace {

// Batches may lie along a grid axis of at most 65,535 blocks, so longer ones go in slices.
constexpr int64_t kLongestBatch = 1 << 15;

// What the products on one device share.
struct Library {
  CublasHandle handle;
  Rehearsal rehearsal;
};

absl::StatusOr<CublasGemm> PrepareGemm(const Library& library, const Gemm& gemm, bool tf32,
                                       int64_t alignment) {
  TROUPE_ASSIGN_OR_RETURN(
      CublasGemm prepared,
      CublasGemm::Prepare(library.handle, gemm,
                          {tf32, static_cast<uint32_t>(alignment), kLibraryWorkspaceBytes}));
  void* operand = library.rehearsal.Placeholder(alignment);
  void* result = library.rehearsal.Placeholder(std::max(alignment, SizeOf(gemm.result_dtype)));
  void* workspace = library.rehearsal.Workspace();
  library.rehearsal.Load([&](cudaStream_t stream) {
    TROUPE_RETURN_IF_ERROR(prepared.Start({operand, operand, result, false, workspace}, stream));
    return prepared.Start({operand, operand, result, true, workspace}, stream);
  });
  return prepared;
}

// Calls of one shape, with an algorithm for each alignment that their operands may have.
struct Series {
  CublasGemm aligned;
  CublasGemm unaligned;
  std::vector<GemmCall> calls;

  absl::Status Run(const Launch& launch, const RealOperands& reals) const {
    for (const GemmCall& call : calls) {
      const void* a = (reals.Input(launch, 0) + call.a_offset).data;
      const void* b = (reals.Input(launch, 1) + call.b_offset).data;
      void* y = (reals.Output(launch, 0) + call.y_offset).data;
      const CublasGemm& gemm = AreVectorAligned({a, b, y}) ? aligned : unaligned;
      std::span<std::byte> workspace = launch.workspace;
      TROUPE_ASSIGN_OR_RETURN(void* scratch, TakeScratch(workspace, gemm.workspace_bytes()));
      TROUPE_RETURN_IF_ERROR(
          gemm.Start({a, b, y, call.accumulate, scratch}, NativeStream(*launch.stream)));
    }
    return absl::OkStatus();
  }
};

// Covers `length` of the plan's batch from matrix `first`.
absl::StatusOr<Series> PrepareSlice(const Library& library, const MatmulPlan& plan, bool tf32,
                                    int64_t first, int64_t length) {
  Gemm gemm = plan.gemm;
  gemm.batch = length;
  std::vector<GemmCall> calls = plan.calls;
  for (GemmCall& call : calls) {
    call.a_offset += first * gemm.a_stride;
    call.b_offset += first * gemm.b_stride;
    call.y_offset += first * gemm.y_stride;
  }
  // The later matrices of a batch are only as well aligned as the strides.
  const int64_t element = SizeOf(gemm.factor_dtype);
  const bool strides_align =
      (gemm.a_stride | gemm.b_stride | gemm.y_stride) * element % kVectorAlignment == 0;
  TROUPE_ASSIGN_OR_RETURN(const CublasGemm unaligned, PrepareGemm(library, gemm, tf32, element));
  if (!strides_align) return Series{unaligned, unaligned, std::move(calls)};
  TROUPE_ASSIGN_OR_RETURN(const CublasGemm aligned,
                          PrepareGemm(library, gemm, tf32, kVectorAlignment));
  return Series{aligned, unaligned, std::move(calls)};
}

KernelOrError NewProduct(const Library& library, const KernelSpec& spec) {
  const MatmulPlan plan = PlanMatmul(spec);
  if (plan.calls.empty()) return NewZeros(spec.outputs[0]);
  std::vector<Series> slices;
  for (int64_t first = 0; first < plan.gemm.batch; first += kLongestBatch) {
    const int64_t length = std::min(kLongestBatch, plan.gemm.batch - first);
    TROUPE_ASSIGN_OR_RETURN(
        Series slice, PrepareSlice(library, plan, spec.attributes.Flag("tf32"), first, length));
    slices.push_back(std::move(slice));
  }
  return KernelFrom([slices = std::move(slices), reals = RealOperands(spec)](const Launch& launch) {
    for (const Series& slice : slices) TROUPE_RETURN_IF_ERROR(slice.Run(launch, reals));
    return absl::OkStatus();
  });
}

// cuBLASLt's GELU is the tanh form, and its ReLU cannot keep its input.
std::optional<cublasLtEpilogue_t> EpilogueOf(const KernelSpec& spec) {
  const bool bias = spec.inputs.size() > 2;
  const bool keeps_input = spec.outputs.size() > 1;
  if (!spec.attributes.Has("activation")) {
    return bias ? std::optional(CUBLASLT_EPILOGUE_BIAS) : std::nullopt;
  }
  const auto activation = static_cast<ChainStep::Function>(spec.attributes.Integer("activation"));
  if (activation == ChainStep::Function::kTanhGelu) {
    if (keeps_input) return bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
    return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
  }
  if (keeps_input) return std::nullopt;
  return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
}

// One call that also adds the bias and applies the activation.
struct FusedProduct {
  CublasGemm gemm;
  // Copies the bias to the workspace, in the result's dtype. Null without a bias.
  std::unique_ptr<Kernel> copy_bias;
  int64_t bias_bytes = 0;

  absl::Status Run(const Launch& launch) const {
    std::span<std::byte> workspace = launch.workspace;
    TROUPE_ASSIGN_OR_RETURN(void* bias, TakeScratch(workspace, bias_bytes));
    TROUPE_ASSIGN_OR_RETURN(void* scratch, TakeScratch(workspace, gemm.workspace_bytes()));
    if (copy_bias != nullptr) {
      TROUPE_RETURN_IF_ERROR(copy_bias->Run(
          {.inputs = launch.inputs.last(1), .outputs = {&bias, 1}, .stream = launch.stream}));
    }
    return gemm.Start({launch.inputs[0], launch.inputs[1], launch.outputs[0], false, scratch, bias,
                       launch.outputs.size() > 1 ? launch.outputs[1] : nullptr},
                      NativeStream(*launch.stream));
  }
};

absl::StatusOr<FusedProduct> PrepareFused(const Library& library, const KernelSpec& spec) {
  constexpr int64_t kAlignedColumns = 8;
  const MatmulPlan plan = PlanMatmul(spec);
  const Gemm& gemm = plan.gemm;
  const std::optional<cublasLtEpilogue_t> epilogue = EpilogueOf(spec);
  const bool has_bias = spec.inputs.size() > 2;
  const int64_t bias_bytes = has_bias ? gemm.n * SizeOf(gemm.result_dtype) : 0;
  const int64_t room = kLibraryWorkspaceBytes - RoundUp(bias_bytes, kBufferAlignment);
  if (!epilogue || plan.calls.size() != 1 || gemm.batch != 1 || gemm.n % kAlignedColumns != 0 ||
      room < 0) {
    return absl::NotFoundError("cuBLASLt has no such epilogue");
  }
  TROUPE_ASSIGN_OR_RETURN(const CublasGemm prepared,
                          CublasGemm::Prepare(library.handle, gemm,
                                              {spec.attributes.Flag("tf32"), kVectorAlignment,
                                               static_cast<uint64_t>(room), *epilogue}));
  void* operand = library.rehearsal.Placeholder(kVectorAlignment);
  library.rehearsal.Load([&](cudaStream_t stream) {
    return prepared.Start(
        {operand, operand, operand, false, library.rehearsal.Workspace(),
         has_bias ? operand : nullptr, spec.outputs.size() > 1 ? operand : nullptr},
        stream);
  });
  FusedProduct fused = {.gemm = prepared, .bias_bytes = bias_bytes};
  if (!has_bias) return fused;
  const ChainStep store = {.output = 0};
  KernelSpec copy = {"chain", WithSteps({}, {&store, 1}), {spec.inputs[2]}, {spec.inputs[2]}};
  copy.outputs[0].dtype = gemm.result_dtype;
  TROUPE_ASSIGN_OR_RETURN(fused.copy_bias, NewChain(copy));
  return fused;
}

KernelOrError NewMatmul(const Library& library, const KernelSpec& spec) {
  const auto product = [&](const KernelSpec& plain) { return NewProduct(library, plain); };
  TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> apart, ProductThenChain(spec, product, NewChain));
  absl::StatusOr<FusedProduct> fused = PrepareFused(library, spec);
  if (!fused.ok()) return apart;
  return KernelFrom([fused = *std::move(fused), apart = std::move(apart)](const Launch& launch) {
    const bool aligned = AreVectorAligned(
        {launch.inputs[0], launch.inputs[1], launch.outputs.front(), launch.outputs.back()});
    return aligned ? fused.Run(launch) : apart->Run(launch);
  });
}

}  // namespace

absl::Status AddMatmulKernels(KernelTable& table, int ordinal) {
  TROUPE_ASSIGN_OR_RETURN(CublasHandle handle, NewCublasHandle());
  TROUPE_ASSIGN_OR_RETURN(Rehearsal rehearsal, Rehearsal::Create(ordinal));
  const auto library = std::make_shared<Library>(std::move(handle), std::move(rehearsal));
  AddProductKinds(table, [library](const KernelSpec& spec) { return NewMatmul(*library, spec); });
  return absl::OkStatus();
}

}  // namespace troupe::cuda
