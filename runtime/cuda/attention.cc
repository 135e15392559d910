// Chooses between cuDNN's attention and the tiled kernels, by shape and never by timing. Both keep
// the same log-sum-exp, so the two passes of one op may choose differently.

#include <algorithm>
#include <optional>
#include <utility>

#include "runtime/cuda/cudnn_attention.h"
#include "runtime/cuda/cudnn_library.h"
#include "runtime/cuda/launch.h"
#include "runtime/kernels/reals.h"

namespace troupe::cuda {
namespace {

using enum CudnnAttention::Tensor;
using Pointers = CudnnAttention::Pointers;

// cuDNN would draw its own dropout mask, and takes other masks only as a dense bias.
bool SuitsCudnn(const KernelSpec& spec, const AttentionGeometry& geometry) {
  constexpr int64_t kAlignedElements = kVectorAlignment / SizeOf(DType::kBF16);
  return spec.inputs[0].dtype == DType::kBF16 && ElementCount(spec.outputs[0].shape) > 0 &&
         geometry.dropout.threshold == 0 && geometry.key_mask_input < 0 &&
         geometry.segment_ids_input < 0 && geometry.first_query == 0 &&
         (geometry.width | geometry.value_width | geometry.queries) % kAlignedElements == 0;
}

// Attention as equal slices, each of some whole samples or of some groups of one sample.
struct Slices {
  AttentionGeometry whole;
  bool backward;
  int64_t groups;  // In each slice, counted through batch and groups.
  CudnnAttention slice;

  Pointers PointersOf(const Launch& launch, int64_t group) const {
    const int64_t head = group * whole.heads_per_group;
    const auto at = [](void* operand, const HeadRows& rows, int64_t index) {
      return (Reals{operand, true} + rows.At(index, 0)).data;
    };
    const auto inputs = launch.inputs.subspan(backward ? 1 : 0);
    const auto results = backward ? inputs.subspan(3) : launch.outputs;
    Pointers pointers = {at(inputs[0], whole.q_rows, head), at(inputs[1], whole.k_rows, group),
                         at(inputs[2], whole.v_rows, group), at(results[0], whole.y_rows, head),
                         static_cast<float*>(results[1]) + head * whole.queries};
    if (!backward) return pointers;
    pointers[kDy] = at(launch.inputs[0], whole.y_rows, head);
    pointers[kDq] = at(launch.outputs[0], whole.q_rows, head);
    pointers[kDk] = at(launch.outputs[whole.GradientOutput(1)], whole.k_rows, group);
    pointers[kDv] = at(launch.outputs[whole.GradientOutput(2)], whole.v_rows, group);
    return pointers;
  }

  bool Takes(const Launch& launch) const {
    return std::ranges::all_of(PointersOf(launch, 0),
                               [](void* pointer) { return IsAligned(pointer, kVectorAlignment); });
  }

  absl::Status Run(const Launch& launch) const {
    std::span<std::byte> workspace = launch.workspace;
    TROUPE_ASSIGN_OR_RETURN(void* scratch, TakeScratch(workspace, slice.workspace_bytes));
    for (int64_t group = 0; group < whole.batch * whole.groups; group += groups) {
      TROUPE_RETURN_IF_ERROR(
          slice.start(PointersOf(launch, group), scratch, NativeStream(*launch.stream)));
    }
    return absl::OkStatus();
  }
};

// The backward pass needs workspace in proportion to the slice.
std::optional<Slices> PrepareLargestSlices(const CudnnLibrary& library, const KernelSpec& spec,
                                           const AttentionGeometry& whole) {
  const CudnnAttention::Settings settings = {spec.kind == "attention_backward",
                                             !spec.attributes.Flag("nondeterministic"),
                                             kLibraryWorkspaceBytes};
  for (int64_t groups = whole.batch * whole.groups; groups > 0; --groups) {
    const bool is_even = groups % whole.groups == 0 ? whole.batch % (groups / whole.groups) == 0
                                                    : whole.groups % groups == 0;
    if (!is_even) continue;
    AttentionGeometry part = whole;
    part.batch = std::max<int64_t>(1, groups / whole.groups);
    part.groups = groups / part.batch;
    part.heads = part.groups * whole.heads_per_group;
    absl::StatusOr<CudnnAttention> slice =
        CudnnAttention::Prepare(library.handle.get(), part, settings);
    if (slice.ok()) return Slices{whole, settings.backward, groups, *std::move(slice)};
    if (!absl::IsNotFound(slice.status())) break;
  }
  return std::nullopt;
}

KernelOrError NewAttention(const std::shared_ptr<CudnnLibrary>& library, const KernelSpec& spec) {
  TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> tiled, spec.kind == "attention"
                                                             ? NewTiledAttention(spec)
                                                             : NewTiledAttentionBackward(spec));
  const AttentionGeometry geometry = PlanAttention(spec);
  if (!SuitsCudnn(spec, geometry)) return tiled;
  const std::scoped_lock lock(library->mutex);
  TROUPE_RETURN_IF_ERROR(library->Start());
  std::optional<Slices> slices = PrepareLargestSlices(*library, spec, geometry);
  if (!slices) return tiled;
  Pointers placeholders;
  placeholders.fill(library->rehearsal.Placeholder(kVectorAlignment));
  library->rehearsal.Load([&](cudaStream_t stream) {
    return slices->slice.start(placeholders, library->rehearsal.Workspace(), stream);
  });
  return KernelFrom(
      [library, slices = *std::move(slices), tiled = std::move(tiled)](const Launch& launch) {
        if (!slices.Takes(launch)) return tiled->Run(launch);
        const std::scoped_lock running(library->mutex);
        return slices.Run(launch);
      });
}

}  // namespace

void AddAttentionKernels(KernelTable& table, const std::shared_ptr<CudnnLibrary>& library) {
  const auto factory = [=](const KernelSpec& spec) { return NewAttention(library, spec); };
  AddAttentionKinds(table, kReals, factory, factory);
}

}  // namespace troupe::cuda
