#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/cuda/cublas_gemm.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/library_call.h"
#include "runtime/kernels/matmul_plan.h"

namespace troupe::cuda {
namespace {

// Batches may lie along a grid axis of at most 65,535 blocks, so longer ones go in slices.
constexpr int64_t kLongestBatch = 1 << 15;

// What the products on one device share.
struct Library {
  CublasHandle handle;
  Rehearsal rehearsal;
};

absl::StatusOr<CublasGemm> PrepareGemm(const Library& library, const Gemm& gemm,
                                       uint32_t alignment) {
  TROUPE_ASSIGN_OR_RETURN(CublasGemm prepared, CublasGemm::Prepare(library.handle, gemm, alignment,
                                                                   kLibraryWorkspaceBytes));
  float* operand = library.rehearsal.Placeholder(alignment);
  void* workspace = library.rehearsal.Workspace();
  TROUPE_RETURN_IF_ERROR(library.rehearsal.Load([&](cudaStream_t stream) {
    TROUPE_RETURN_IF_ERROR(prepared.Start({operand, operand, operand, false, workspace}, stream));
    return prepared.Start({operand, operand, operand, true, workspace}, stream);
  }));
  return prepared;
}

// Calls of one shape, with an algorithm for each alignment that their operands may have.
struct Series {
  CublasGemm aligned;
  CublasGemm unaligned;
  std::vector<GemmCall> calls;

  absl::Status Run(const Launch& launch) const {
    for (const GemmCall& call : calls) {
      const float* a = launch.Input<float>(0) + call.a_offset;
      const float* b = launch.Input<float>(1) + call.b_offset;
      float* y = launch.Output<float>(0) + call.y_offset;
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
absl::StatusOr<Series> PrepareSlice(const Library& library, const MatmulPlan& plan, int64_t first,
                                    int64_t length) {
  Gemm gemm = plan.gemm;
  gemm.batch = length;
  std::vector<GemmCall> calls = plan.calls;
  for (GemmCall& call : calls) {
    call.a_offset += first * gemm.a_stride;
    call.b_offset += first * gemm.b_stride;
    call.y_offset += first * gemm.y_stride;
  }
  // The later matrices of a batch are only as well aligned as the strides.
  const bool strides_align =
      (gemm.a_stride | gemm.b_stride | gemm.y_stride) * sizeof(float) % kVectorAlignment == 0;
  TROUPE_ASSIGN_OR_RETURN(const CublasGemm unaligned, PrepareGemm(library, gemm, sizeof(float)));
  if (!strides_align) return Series{unaligned, unaligned, std::move(calls)};
  TROUPE_ASSIGN_OR_RETURN(const CublasGemm aligned, PrepareGemm(library, gemm, kVectorAlignment));
  return Series{aligned, unaligned, std::move(calls)};
}

KernelOrError NewMatmul(const Library& library, const KernelSpec& spec) {
  const MatmulPlan plan = PlanMatmul(spec);
  if (plan.calls.empty()) return NewZeros(spec.outputs[0]);
  std::vector<Series> slices;
  for (int64_t first = 0; first < plan.gemm.batch; first += kLongestBatch) {
    const int64_t length = std::min(kLongestBatch, plan.gemm.batch - first);
    TROUPE_ASSIGN_OR_RETURN(Series slice, PrepareSlice(library, plan, first, length));
    slices.push_back(std::move(slice));
  }
  return KernelFrom([slices = std::move(slices)](const Launch& launch) {
    for (const Series& slice : slices) TROUPE_RETURN_IF_ERROR(slice.Run(launch));
    return absl::OkStatus();
  });
}

}  // namespace

absl::Status AddMatmulKernels(KernelTable& table, int ordinal) {
  TROUPE_ASSIGN_OR_RETURN(CublasHandle handle, NewCublasHandle());
  TROUPE_ASSIGN_OR_RETURN(Rehearsal rehearsal, Rehearsal::Create(ordinal));
  const auto library = std::make_shared<Library>(std::move(handle), std::move(rehearsal));
  table.Add("matmul", [library](const KernelSpec& spec) { return NewMatmul(*library, spec); });
  table.Add("contract", [library](const KernelSpec& spec) {
    return NewMatmul(*library, ContractAsMatmul(spec));
  });
  return absl::OkStatus();
}

}  // namespace troupe::cuda
