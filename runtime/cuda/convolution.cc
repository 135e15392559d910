#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "job/kinds/images.h"
#include "runtime/cuda/cudnn_convolution.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/library_call.h"
#include "runtime/cuda/plan_cache.h"

namespace troupe::cuda {
namespace {

using Result = Convolution::Result;

CudnnConvolution::Operands OperandsOf(const Launch& launch, Result result) {
  const auto* first = launch.Input<std::byte>(0);
  const auto* second = launch.Input<std::byte>(1);
  const auto* output = launch.Output<std::byte>(0);
  if (result == Result::kY) return {.x = first, .weight = second, .y = output};
  if (result == Result::kX) return {.x = output, .weight = second, .y = first};
  return {.x = second, .weight = output, .y = first};
}

// Some of a convolution's samples. The offsets are in bytes.
struct Slice {
  CudnnConvolution plan;
  int64_t x_offset;
  int64_t y_offset;
};
using Slices = std::vector<Slice>;

absl::Status RunSlices(const Slices& slices, const Launch& launch,
                       const CudnnConvolution::Operands& whole) {
  for (const auto& [plan, x_offset, y_offset] : slices) {
    std::span<std::byte> workspace = launch.workspace;
    TROUPE_ASSIGN_OR_RETURN(void* scratch, TakeScratch(workspace, plan.workspace_bytes()));
    TROUPE_RETURN_IF_ERROR(
        plan.Start({whole.x + x_offset, whole.weight, whole.y + y_offset, scratch},
                   NativeStream(*launch.stream)));
  }
  return absl::OkStatus();
}

class ConvolutionFactory {
 public:
  explicit ConvolutionFactory(std::shared_ptr<CudnnLibrary> library)
      : library_(std::move(library)) {}

  KernelOrError NewKernel(const KernelSpec& spec, Result result) {
    const ops::MathMode mode = spec.op.As<ops::Convolution>().mode;
    Convolution whole = {PlanConvolution(spec), result, spec.outputs[0].dtype, mode.tf32,
                         mode.nondeterministic};
    if (whole.empty()) return NewZeros(spec.outputs[0]);
    whole.workspace_limit = WorkspaceOf(spec);
    const std::scoped_lock lock(library_->mutex);
    TROUPE_RETURN_IF_ERROR(library_->Start());
    TROUPE_ASSIGN_OR_RETURN(Slices aligned, PrepareAligned(whole));
    // The heuristics may have nothing for unaligned BF16, which a plan seldom holds.
    whole.alignment = SizeOf(whole.dtype);
    absl::StatusOr<Slices> unaligned = PrepareFewestSlices(whole);
    return KernelFrom([library = library_, result, aligned = std::move(aligned),
                       unaligned = std::move(unaligned)](const Launch& launch) {
      const CudnnConvolution::Operands operands = OperandsOf(launch, result);
      const std::scoped_lock running(library->mutex);
      if (AreVectorAligned({operands.x, operands.weight, operands.y})) {
        return RunSlices(aligned, launch, operands);
      }
      TROUPE_RETURN_IF_ERROR(unaligned.status());
      TROUPE_RETURN_IF_ERROR(library->context->fallbacks().Note(
          "a convolution takes a slower engine, because an operand is not aligned to 16 bytes"));
      return RunSlices(*unaligned, launch, operands);
    });
  }

 private:
  // On tensor cores if the job allows them, in slices if it must be. They are of no use to a
  // depthwise convolution, which sums over no channels.
  absl::StatusOr<Slices> PrepareAligned(Convolution whole) {
    LibraryContext& context = *library_->context;
    const bool depthwise = whole.groups > 1 && whole.groups == whole.channels;
    whole.alignment = kVectorAlignment;
    whole.on_tensor_cores = (whole.dtype == DType::kBF16 || whole.tf32) && !depthwise;
    absl::StatusOr<Slices> slices = PrepareFewestSlices(whole);
    if (whole.on_tensor_cores && !slices.ok()) {
      TROUPE_RETURN_IF_ERROR(context.fallbacks().Note(absl::StrCat(
          "a convolution runs without tensor cores, because ", slices.status().message())));
      whole.on_tensor_cores = false;
      slices = PrepareFewestSlices(whole);
    }
    if (!slices.ok() || slices->size() == 1) return slices;
    constexpr int64_t kTileElements = int64_t{128} * 128;
    TROUPE_RETURN_IF_ERROR(context.NoteIfSlicesAreSmall(
        "a convolution", ElementCount(whole.y()) / std::ssize(*slices) / kTileElements));
    return slices;
  }

  // Fewer samples need less workspace, and keep a tensor within the sizes that engines take.
  absl::StatusOr<Slices> PrepareFewestSlices(const Convolution& whole) {
    // Each try asks the heuristics again, so the count grows by half.
    for (int64_t count = 1;; count = std::min(whole.samples, count + (count + 1) / 2)) {
      absl::StatusOr<Slices> slices = PrepareSlices(whole, count);
      if (!absl::IsNotFound(slices.status()) || count == whole.samples) return slices;
    }
  }

  absl::StatusOr<Slices> PrepareSlices(const Convolution& whole, int64_t count) {
    const int64_t element = SizeOf(whole.dtype);
    const int64_t x_stride = ElementCount(whole.x()) / whole.samples * element;
    const int64_t y_stride = ElementCount(whole.y()) / whole.samples * element;
    Slices slices;
    for (const auto& [first, samples] : EvenRuns(whole.samples, count)) {
      Convolution part = whole;
      part.samples = samples;
      part.accumulate = whole.result == Result::kWeight && first > 0;
      if ((first * x_stride | first * y_stride) % whole.alignment != 0) part.alignment = element;
      TROUPE_ASSIGN_OR_RETURN(CudnnConvolution plan, plans_.Get(part, [&] { return Build(part); }));
      slices.push_back({std::move(plan), first * x_stride, first * y_stride});
    }
    return slices;
  }

  absl::StatusOr<CudnnConvolution> Build(const Convolution& convolution) const {
    const LibraryContext& context = *library_->context;
    TROUPE_ASSIGN_OR_RETURN(CudnnConvolution plan,
                            CudnnConvolution::Prepare(library_->handle, convolution));
    const std::byte* operand = context.Placeholder(convolution.alignment);
    context.Preload([&](cudaStream_t stream) {
      return plan.Start({operand, operand, operand, context.Placeholder(kBufferAlignment)}, stream);
    });
    return plan;
  }

  std::shared_ptr<CudnnLibrary> library_;
  PlanCache<Convolution, CudnnConvolution> plans_;
};

}  // namespace

void AddConvolutionKernels(KernelTable& table, const std::shared_ptr<CudnnLibrary>& library) {
  const auto factory = std::make_shared<ConvolutionFactory>(library);
  const auto add = [&](OpKind kind, Result result) {
    table.Add(kind, {{kF32OrBF16}, {kF32OrBF16}},
              [=](const KernelSpec& spec) { return factory->NewKernel(spec, result); });
  };
  add(ops::kConv2d, Result::kY);
  add(ops::kConv2dBackwardInput, Result::kX);
  add(ops::kConv2dBackwardWeight, Result::kWeight);
}

}  // namespace troupe::cuda
