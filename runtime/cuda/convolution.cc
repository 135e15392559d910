#include <memory>
#include <mutex>
#include <utility>

#include "runtime/cuda/cudnn_convolution.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/library_call.h"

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

// A convolution as equal slices of its samples, one after another.
struct Slices {
  CudnnConvolution slice;
  int64_t count;
  int64_t x_stride;  // These two are in bytes.
  int64_t y_stride;
  int64_t zeroed_bytes;  // Of a weight's gradient that the slices add to.

  absl::Status Run(const Launch& launch, CudnnConvolution::Operands operands) const {
    std::span<std::byte> workspace = launch.workspace;
    TROUPE_ASSIGN_OR_RETURN(operands.workspace, TakeScratch(workspace, slice.workspace_bytes()));
    TROUPE_RETURN_IF_ERROR(FillWithZeros(*launch.stream, launch.outputs[0], zeroed_bytes));
    for (int64_t i = 0; i < count; ++i) {
      TROUPE_RETURN_IF_ERROR(slice.Start(operands, NativeStream(*launch.stream)));
      operands.x += x_stride;
      operands.y += y_stride;
    }
    return absl::OkStatus();
  }
};

absl::StatusOr<Slices> PrepareSlices(const CudnnLibrary& library, Convolution slice, int64_t count,
                                     int64_t alignment) {
  slice.samples /= count;
  slice.accumulate = slice.result == Result::kWeight && count > 1;
  const int64_t element = SizeOf(slice.dtype);
  const int64_t x_stride = ElementCount(slice.x()) * element;
  const int64_t y_stride = ElementCount(slice.y()) * element;
  // The later slices are only as well aligned as the strides.
  if (count > 1 && (x_stride | y_stride) % alignment != 0) alignment = element;
  TROUPE_ASSIGN_OR_RETURN(
      const CudnnConvolution prepared,
      CudnnConvolution::Prepare(library.handle, slice, alignment, kLibraryWorkspaceBytes));
  const auto* operand =
      reinterpret_cast<const std::byte*>(library.rehearsal.Placeholder(alignment));
  library.rehearsal.Load([&](cudaStream_t stream) {
    return prepared.Start({operand, operand, operand, library.rehearsal.Workspace()}, stream);
  });
  const int64_t zeroed = slice.accumulate ? ElementCount(slice.weight()) : 0;
  return Slices{prepared, count, x_stride, y_stride, zeroed * element};
}

// Fewer samples need less workspace, and keep a tensor within the sizes that engines take.
absl::StatusOr<Slices> PrepareFewestSlices(const CudnnLibrary& library, const Convolution& whole,
                                           int64_t alignment) {
  for (int64_t count = 1; count < whole.samples; ++count) {
    if (whole.samples % count != 0) continue;
    absl::StatusOr<Slices> slices = PrepareSlices(library, whole, count, alignment);
    if (!absl::IsNotFound(slices.status())) return slices;
  }
  return PrepareSlices(library, whole, whole.samples, alignment);
}

KernelOrError NewConvolution(const std::shared_ptr<CudnnLibrary>& library, Result result,
                             const KernelSpec& spec) {
  const Convolution whole = {PlanConvolution(spec), result, spec.outputs[0].dtype,
                             spec.attributes.Flag("tf32"),
                             spec.attributes.Flag("nondeterministic")};
  if (whole.empty()) return NewZeros(spec.outputs[0]);
  const std::scoped_lock lock(library->mutex);
  TROUPE_RETURN_IF_ERROR(library->Start());
  TROUPE_ASSIGN_OR_RETURN(const Slices aligned,
                          PrepareFewestSlices(*library, whole, kVectorAlignment));
  // The heuristics may have nothing for unaligned BF16, which a plan seldom holds.
  const absl::StatusOr<Slices> unaligned =
      PrepareFewestSlices(*library, whole, SizeOf(whole.dtype));
  return KernelFrom([library, result, aligned, unaligned](const Launch& launch) {
    const CudnnConvolution::Operands operands = OperandsOf(launch, result);
    const std::scoped_lock lock(library->mutex);
    if (AreVectorAligned({operands.x, operands.weight, operands.y})) {
      return aligned.Run(launch, operands);
    }
    return unaligned.ok() ? unaligned->Run(launch, operands) : unaligned.status();
  });
}

}  // namespace

void AddConvolutionKernels(KernelTable& table, const std::shared_ptr<CudnnLibrary>& library) {
  const auto add = [&](const char* kind, Result result) {
    table.Add(kind, {{kReals}, {kReals}},
              [=](const KernelSpec& spec) { return NewConvolution(library, result, spec); });
  };
  add("conv2d", Result::kY);
  add("conv2d_backward_input", Result::kX);
  add("conv2d_backward_weight", Result::kWeight);
}

}  // namespace troupe::cuda
