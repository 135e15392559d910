// Chooses between cuDNN's attention and the tiled kernels, by shape and never by timing. Both keep
// the same log-sum-exp, so the two passes of one op may choose differently.

#include <algorithm>
#include <utility>
#include <vector>

#include "job/kinds/gpu_workspace.h"
#include "job/kinds/layers.h"
#include "runtime/cuda/cuda_memory.h"
#include "runtime/cuda/cudnn_attention.h"
#include "runtime/cuda/cudnn_library.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/plan_cache.h"
#include "runtime/kernels/float_pointer.h"

namespace troupe::cuda {
namespace {

using enum CudnnAttention::Tensor;
using Pointers = CudnnAttention::Pointers;
using Problem = CudnnAttention::Problem;

// The keys that one thread block of cuDNN's backward pass takes.
constexpr int64_t kKeyTile = 128;

// cuDNN would draw its own dropout mask, and takes other masks only as a dense bias.
absl::Status CheckSuitsCudnn(const AttentionGeometry& geometry) {
  constexpr int64_t kAlignedElements = kVectorAlignment / SizeOf(DType::kBF16);
  if (geometry.dropout.threshold != 0) return absl::UnimplementedError("it has dropout");
  if (geometry.key_mask) return absl::UnimplementedError("it has a key mask");
  if (geometry.segment_ids) return absl::UnimplementedError("it has segment ids");
  if (geometry.windowed) return absl::UnimplementedError("it has a window");
  if (geometry.soft_cap != 0) return absl::UnimplementedError("it has a soft cap");
  if (geometry.bias) return absl::UnimplementedError("it has a bias");
  if (geometry.sinks) return absl::UnimplementedError("it has sinks");
  if (geometry.first_query != 0) return absl::UnimplementedError("its queries are split");
  if ((geometry.width | geometry.value_width | geometry.queries) % kAlignedElements != 0) {
    return absl::UnimplementedError("its width or its number of queries is no multiple of 8");
  }
  return absl::OkStatus();
}

absl::Status NoteTiled(Fallbacks& fallbacks, std::string_view reason) {
  return fallbacks.Note(absl::StrCat("BF16 attention runs without tensor cores, because ", reason));
}

// cuDNN's plan for one size of slice, with the operands that never change.
struct SlicePlan {
  CudnnAttention attention;
  std::shared_ptr<std::byte> query_lengths;  // Both are null unless Problem::has_lengths.
  std::shared_ptr<std::byte> key_lengths;

  absl::Status Start(Pointers pointers, void* workspace, cudaStream_t stream) const {
    pointers[kQueryLengths] = query_lengths.get();
    pointers[kKeyLengths] = key_lengths.get();
    return attention.start(pointers, workspace, stream);
  }
};

// Attention as slices, each of some whole samples or of some groups of one sample.
struct Slices {
  AttentionGeometry whole;
  bool backward = false;
  // Each with its first group, counted through batch and groups.
  std::vector<std::pair<int64_t, SlicePlan>> plans;

  Pointers PointersOf(const Launch& launch, int64_t group) const {
    const int64_t head = group * whole.heads_per_group;
    const auto at = [](void* operand, const HeadRows& rows, int64_t index) {
      return (FloatPointer{operand, true} + rows.At(index, 0)).data;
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
    for (const auto& [group, plan] : plans) {
      std::span<std::byte> workspace = launch.workspace;
      TROUPE_ASSIGN_OR_RETURN(void* scratch,
                              TakeScratch(workspace, plan.attention.workspace_bytes));
      TROUPE_RETURN_IF_ERROR(
          plan.Start(PointersOf(launch, group), scratch, NativeStream(*launch.stream)));
    }
    return absl::OkStatus();
  }
};

class AttentionFactory {
 public:
  explicit AttentionFactory(std::shared_ptr<CudnnLibrary> library) : library_(std::move(library)) {}

  KernelOrError NewKernel(const KernelSpec& spec, bool backward) {
    TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> tiled,
                            backward ? NewTiledAttentionBackward(spec) : NewTiledAttention(spec));
    const AttentionGeometry geometry = PlanAttention(spec);
    const bool empty = geometry.batch * geometry.heads * geometry.queries * geometry.keys == 0 ||
                       geometry.width * geometry.value_width == 0;
    if (spec.inputs[0].dtype != DType::kBF16 || empty) return tiled;

    const std::scoped_lock lock(library_->mutex);
    absl::StatusOr<Slices> slices = PrepareFewestSlices(spec, geometry, backward);
    LibraryContext& context = *library_->context;
    if (!slices.ok()) {
      TROUPE_RETURN_IF_ERROR(NoteTiled(context.fallbacks(), slices.status().message()));
      return tiled;
    }
    if (const int64_t count = std::ssize(slices->plans); count > 1) {
      TROUPE_RETURN_IF_ERROR(context.NoteIfSlicesAreSmall(
          "attention",
          geometry.batch * geometry.heads / count * DivideRoundingUp(geometry.keys, kKeyTile)));
    }
    return KernelFrom([library = library_, slices = *std::move(slices),
                       tiled = std::move(tiled)](const Launch& launch) {
      if (!slices.Takes(launch)) {
        TROUPE_RETURN_IF_ERROR(
            NoteTiled(library->context->fallbacks(), "an operand is not aligned to 16 bytes"));
        return tiled->Run(launch);
      }
      const std::scoped_lock running(library->mutex);
      return slices.Run(launch);
    });
  }

 private:
  absl::StatusOr<Slices> PrepareFewestSlices(const KernelSpec& spec, const AttentionGeometry& whole,
                                             bool backward) {
    TROUPE_RETURN_IF_ERROR(CheckSuitsCudnn(whole));
    TROUPE_RETURN_IF_ERROR(library_->Start());
    Problem problem = Problem::For(whole);
    problem.backward = backward;
    problem.deterministic = !spec.op.As<ops::Attention>().mode.nondeterministic;
    // Up to cuDNN 9.15.0 the backward pass needs lengths for a last tile that is not full. Given
    // none, the frontend copies its own from a temporary on the host, which a CUDA graph would read
    // after it is freed.
    problem.has_lengths = backward && whole.keys % kKeyTile != 0;
    problem.workspace_limit = WorkspaceOf(spec);

    // Building a plan is slow, so start from the size that should fit, by the plan's own estimate.
    int64_t groups = whole.batch * whole.groups;
    const AttentionGroup group = {whole.heads_per_group, whole.queries, whole.keys, whole.width,
                                  whole.value_width};
    while (backward && groups > 1 &&
           AttentionBackwardWorkspace(group, groups, problem.deterministic) >
               problem.workspace_limit) {
      --groups;
    }
    for (;; groups /= 2) {
      absl::StatusOr<Slices> slices = PrepareSlices(whole, problem, groups);
      if (!absl::IsResourceExhausted(slices.status()) || groups == 1) return slices;
    }
  }

  absl::StatusOr<Slices> PrepareSlices(const AttentionGeometry& whole, Problem problem,
                                       int64_t most_groups) {
    const int64_t most_samples = std::max<int64_t>(1, most_groups / whole.groups);
    Slices slices = {whole, problem.backward};
    for (const Run& samples : EvenRuns(whole.batch, DivideRoundingUp(whole.batch, most_samples))) {
      for (const Run& groups :
           EvenRuns(whole.groups, DivideRoundingUp(whole.groups, most_groups))) {
        problem.batch = samples.length;
        problem.groups = groups.length;
        TROUPE_ASSIGN_OR_RETURN(SlicePlan plan,
                                plans_.Get(problem, [&] { return Build(problem); }));
        slices.plans.emplace_back(samples.first * whole.groups + groups.first, std::move(plan));
      }
    }
    return slices;
  }

  absl::StatusOr<SlicePlan> Build(const Problem& problem) const {
    const LibraryContext& context = *library_->context;
    SlicePlan plan;
    TROUPE_ASSIGN_OR_RETURN(plan.attention,
                            CudnnAttention::Prepare(library_->handle.get(), problem));
    if (problem.has_lengths) {
      const auto upload = [&](int64_t length) {
        const std::vector<int32_t> lengths(problem.batch, static_cast<int32_t>(length));
        return UploadToGpu(context.ordinal(), std::as_bytes(std::span(lengths)));
      };
      TROUPE_ASSIGN_OR_RETURN(plan.query_lengths, upload(problem.queries));
      TROUPE_ASSIGN_OR_RETURN(plan.key_lengths, upload(problem.keys));
    }
    Pointers placeholders = {};
    std::fill_n(placeholders.begin(), problem.backward ? kQueryLengths : kDy,
                context.Placeholder(kVectorAlignment));
    context.Preload([&](cudaStream_t stream) {
      return plan.Start(placeholders, context.Placeholder(kBufferAlignment), stream);
    });
    return plan;
  }

  std::shared_ptr<CudnnLibrary> library_;
  PlanCache<Problem, SlicePlan> plans_;
};

}  // namespace

void AddAttentionKernels(KernelTable& table, const std::shared_ptr<CudnnLibrary>& library) {
  const auto factory = std::make_shared<AttentionFactory>(library);
  AddAttentionKinds(
      table, kF32OrBF16, [=](const KernelSpec& spec) { return factory->NewKernel(spec, false); },
      [=](const KernelSpec& spec) { return factory->NewKernel(spec, true); });
}

}  // namespace troupe::cuda
