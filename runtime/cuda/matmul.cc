#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "job/kinds/chain.h"
#include "job/kinds/products.h"
#include "runtime/cuda/addend.h"
#include "runtime/cuda/cublas_gemm.h"
#include "runtime/cuda/cublas_tuner.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/library_call.h"
#include "runtime/cuda/plan_cache.h"
#include "runtime/kernels/chain_plan.h"
#include "runtime/kernels/float_pointer.h"
#include "runtime/kernels/gpu_parts.h"
#include "runtime/kernels/matmul_plan.h"

namespace troupe::cuda {
namespace {

// What the products on one device share.
struct Library {
  absl::StatusOr<CublasGemm> Prepare(const Gemm& gemm, const CublasGemm::Settings& settings) {
    const std::scoped_lock lock(mutex);
    return plans.Get({gemm, settings}, [&]() -> absl::StatusOr<CublasGemm> {
      TROUPE_ASSIGN_OR_RETURN(CublasGemm plan, CublasGemm::Prepare(handle, gemm, settings));
      // The other alignments are rare, and slow whatever the algorithm.
      if (tuner && settings.alignment == kVectorAlignment) {
        if (const absl::Status tuned = tuner->Tune(gemm, settings, plan); !tuned.ok()) {
          TROUPE_RETURN_IF_ERROR(context->fallbacks().Note(absl::StrCat(
              "a matmul takes cuBLASLt's first algorithm, because ", tuned.message())));
        }
      }
      void* factor = context->Placeholder(settings.alignment);
      void* result = context->Placeholder(std::max(settings.alignment, SizeOf(gemm.result_dtype)));
      CublasGemm::Operands operands = {
          factor, factor, result, false, context->Placeholder(kBufferAlignment), result, result};
      context->Preload([&](cudaStream_t stream) {
        TROUPE_RETURN_IF_ERROR(plan.Start(operands, stream));
        operands.accumulate = true;
        return plan.Start(operands, stream);
      });
      return plan;
    });
  }

  std::shared_ptr<LibraryContext> context;
  CublasHandle handle;
  std::optional<CublasTuner> tuner;
  std::mutex mutex;  // Guards the plans, whose descriptors a launch writes to.
  PlanCache<std::pair<Gemm, CublasGemm::Settings>, CublasGemm> plans;
};

// Calls of one shape, with an algorithm for each alignment that their operands may have. It is no
// error that cuBLASLt has none for an alignment, until a call has that alignment.
struct Series {
  absl::StatusOr<CublasGemm> aligned;
  absl::StatusOr<CublasGemm> unaligned;
  bool on_tensor_cores = false;
  std::vector<GemmCall> calls;

  absl::Status Run(const Launch& launch, const FloatOperands& float_operands,
                   Fallbacks& fallbacks) const {
    for (const GemmCall& call : calls) {
      const void* a = (float_operands.Input(launch, 0) + call.a_offset).data;
      const void* b = (float_operands.Input(launch, 1) + call.b_offset).data;
      void* y = (float_operands.Output(launch, 0) + call.y_offset).data;
      const bool is_aligned = aligned.ok() && AreVectorAligned({a, b, y});
      const absl::StatusOr<CublasGemm>& gemm = is_aligned ? aligned : unaligned;
      TROUPE_RETURN_IF_ERROR(gemm.status());
      if (!is_aligned && on_tensor_cores) {
        TROUPE_RETURN_IF_ERROR(fallbacks.Note(
            "a matmul takes a slower algorithm, because a matrix is not aligned to 16 bytes"));
      }
      std::span<std::byte> workspace = launch.workspace;
      TROUPE_ASSIGN_OR_RETURN(void* scratch, TakeScratch(workspace, gemm->workspace_bytes()));
      TROUPE_RETURN_IF_ERROR(
          gemm->Start({a, b, y, call.accumulate, scratch}, NativeStream(*launch.stream)));
    }
    return absl::OkStatus();
  }
};

// Covers `length` of the plan's batch from matrix `first`.
absl::StatusOr<Series> PrepareSlice(Library& library, const KernelSpec& spec,
                                    const MatmulPlan& plan, int64_t first, int64_t length) {
  Gemm gemm = plan.gemm;
  gemm.batch = length;
  const bool tf32 = spec.op.As<ops::Matmul>().mode.tf32;
  Series series;
  series.on_tensor_cores = tf32 || gemm.factor_dtype == DType::kBF16;
  series.calls = plan.calls;
  for (GemmCall& call : series.calls) {
    call.a_offset += first * gemm.a_stride;
    call.b_offset += first * gemm.b_stride;
    call.y_offset += first * gemm.y_stride;
  }
  const int64_t element = SizeOf(gemm.factor_dtype);
  series.unaligned = library.Prepare(gemm, {tf32, element, WorkspaceOf(spec)});
  // The later matrices of a batch are only as well aligned as the strides.
  if ((gemm.a_stride | gemm.b_stride | gemm.y_stride) * element % kVectorAlignment == 0) {
    series.aligned = library.Prepare(gemm, {tf32, kVectorAlignment, WorkspaceOf(spec)});
  }
  if (!series.aligned.ok()) TROUPE_RETURN_IF_ERROR(series.unaligned.status());
  return series;
}

KernelOrError NewProduct(const std::shared_ptr<Library>& library, const KernelSpec& spec) {
  const auto& matmul = spec.op.As<ops::Matmul>();
  const Addend addend(matmul.addend, matmul.accumulates, spec.outputs[0]);
  MatmulPlan plan = PlanMatmul(spec);
  if (plan.calls.empty() && !addend.exists()) return NewZeros(spec.outputs[0]);
  for (GemmCall& call : plan.calls) call.accumulate |= addend.exists();
  std::vector<Series> slices;
  for (int64_t first = 0; !plan.calls.empty() && first < plan.gemm.batch;
       first += kLongestGpuBatch) {
    const int64_t length = std::min(kLongestGpuBatch, plan.gemm.batch - first);
    TROUPE_ASSIGN_OR_RETURN(Series slice, PrepareSlice(*library, spec, plan, first, length));
    slices.push_back(std::move(slice));
  }
  return KernelFrom([library, addend, slices = std::move(slices),
                     float_operands = FloatOperands(spec)](const Launch& launch) {
    TROUPE_RETURN_IF_ERROR(addend.Load(launch));
    const std::scoped_lock lock(library->mutex);
    for (const Series& slice : slices) {
      TROUPE_RETURN_IF_ERROR(slice.Run(launch, float_operands, library->context->fallbacks()));
    }
    return absl::OkStatus();
  });
}

// For a matmul with a bias, an activation or both. cuBLASLt's GELU is the tanh form.
absl::StatusOr<cublasLtEpilogue_t> EpilogueOf(const KernelSpec& spec, const Gemm& gemm) {
  const auto& matmul = spec.op.As<ops::Matmul>();
  if (!matmul.activation) return CUBLASLT_EPILOGUE_BIAS;
  const bool bias = static_cast<bool>(matmul.bias);
  const bool keeps_input = static_cast<bool>(matmul.preactivation);
  if (matmul.activation != ops::kTanhGelu) {
    if (keeps_input) return absl::UnimplementedError("cuBLASLt's ReLU cannot keep its input");
    return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
  }
  if (!keeps_input) return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
  if (gemm.n % 8 != 0) {
    return absl::UnimplementedError("cuBLASLt keeps GELU's input only for multiples of 8 columns");
  }
  return bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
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

absl::StatusOr<FusedProduct> PrepareFused(Library& library, const KernelSpec& spec,
                                          const MatmulPlan& plan) {
  const Gemm& gemm = plan.gemm;
  if (plan.calls.size() != 1 || gemm.batch != 1) {
    return absl::UnimplementedError("it is a batch of products");
  }
  TROUPE_ASSIGN_OR_RETURN(const cublasLtEpilogue_t epilogue, EpilogueOf(spec, gemm));
  const bool has_bias = static_cast<bool>(spec.op.As<ops::Matmul>().bias);
  const int64_t bias_bytes = has_bias ? gemm.n * SizeOf(gemm.result_dtype) : 0;
  const int64_t room = WorkspaceOf(spec) - RoundUp(bias_bytes, kBufferAlignment);
  if (room < 0) return absl::UnimplementedError("the bias is larger than the workspace");
  TROUPE_ASSIGN_OR_RETURN(CublasGemm prepared,
                          library.Prepare(gemm, {spec.op.As<ops::Matmul>().mode.tf32,
                                                 kVectorAlignment, room, epilogue}));
  FusedProduct fused = {.gemm = std::move(prepared), .bias_bytes = bias_bytes};
  if (!has_bias) return fused;

  KernelSpec copy = {ConvertingChain(), {spec.inputs[2]}, {spec.inputs[2]}};
  copy.outputs[0].dtype = gemm.result_dtype;
  TROUPE_ASSIGN_OR_RETURN(fused.copy_bias, NewChain(copy));
  return fused;
}

absl::Status NoteUnfused(const Library& library, std::string_view reason) {
  return library.context->fallbacks().Note(
      absl::StrCat("a matmul's bias or activation takes a second kernel, because ", reason));
}

KernelOrError NewMatmul(const std::shared_ptr<Library>& library, const KernelSpec& spec) {
  const auto product = [&](const KernelSpec& plain) { return NewProduct(library, plain); };
  KernelOrError apart = ProductThenChain(spec, product, NewChain);
  const MatmulPlan plan = PlanMatmul(spec);
  if (!spec.op.As<ops::Matmul>().has_epilogue() || plan.calls.empty()) return apart;
  absl::StatusOr<FusedProduct> fused = PrepareFused(*library, spec, plan);
  if (!fused.ok()) {
    if (apart.ok()) TROUPE_RETURN_IF_ERROR(NoteUnfused(*library, fused.status().message()));
    return apart;
  }
  return KernelFrom(
      [library, fused = *std::move(fused), apart = std::move(apart)](const Launch& launch) {
        if (AreVectorAligned({launch.inputs[0], launch.inputs[1], launch.outputs.front(),
                              launch.outputs.back()})) {
          const std::scoped_lock lock(library->mutex);
          return fused.Run(launch);
        }
        TROUPE_RETURN_IF_ERROR(apart.status());
        TROUPE_RETURN_IF_ERROR(NoteUnfused(*library, "a matrix is not aligned to 16 bytes"));
        return (*apart)->Run(launch);
      });
}

}  // namespace

absl::Status AddMatmulKernels(KernelTable& table, std::shared_ptr<LibraryContext> context) {
  const auto library = std::make_shared<Library>();
  library->context = std::move(context);
  TROUPE_ASSIGN_OR_RETURN(library->handle, NewCublasHandle());
  TROUPE_ASSIGN_OR_RETURN(library->tuner,
                          CublasTuner::FromEnvironment(library->context->ordinal()));
  AddProductKinds(table, [library](const KernelSpec& spec) { return NewMatmul(library, spec); });
  return absl::OkStatus();
}

}  // namespace troupe::cuda
