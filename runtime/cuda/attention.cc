// Chooses between cuDNN's attention and the tiled kernels, by shape and never by timing. Both keep
// the same log-sum-exp, so the two passes of one op may choose differently.

#include <algorithm>
#include <utility>
#include <vector>

#include "base/byte_size.h"
#include "runtime/cuda/attention_stager.h"
#include "runtime/cuda/cudnn_attention.h"
#include "runtime/cuda/cudnn_library.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/plan_cache.h"
#include "runtime/kernels/cudnn_form.h"
#include "runtime/kernels/float_pointer.h"

namespace troupe::cuda {
namespace {

using enum CudnnAttention::Tensor;
using Pointers = CudnnAttention::Pointers;
using Problem = CudnnAttention::Problem;

absl::Status NoteTiled(Fallbacks& fallbacks, std::string_view reason) {
  return fallbacks.Note(absl::StrCat("BF16 attention runs without tensor cores, because ", reason));
}

// For a slice of so many samples, each with so many groups.
Problem ProblemOf(const CudnnForm& form, int64_t samples, int64_t groups) {
  const AttentionGeometry& whole = form.geometry;
  const auto strides = [](const HeadRows& rows) {
    return Problem::Strides{rows.sample_stride, rows.head_stride, rows.row_stride};
  };
  Problem problem = {.batch = samples,
                     .groups = groups,
                     .heads_per_group = whole.heads_per_group,
                     .queries = whole.queries,
                     .keys = whole.keys,
                     .width = whole.width,
                     .value_width = whole.value_width,
                     .q_strides = strides(whole.q_rows),
                     .k_strides = strides(whole.k_rows),
                     .v_strides = strides(whole.v_rows),
                     .y_strides = strides(whole.y_rows),
                     .scale = whole.scale,
                     .backward = form.backward,
                     .deterministic = form.deterministic,
                     .has_lengths = form.has_lengths,
                     .has_dbias = form.staging.dscores};
  if (whole.FirstKey(whole.queries - 1) > 0 && !form.staging.bias_has_window)
    problem.left_bound = static_cast<int>(whole.left + 1);
  if (whole.EndOfKeys(0) < whole.keys)
    problem.right_bound = static_cast<int>(whole.EndOfKeys(0) - 1);
  if (form.staging.bias) {
    problem.bias = {form.staging.bias_has_samples ? samples : 1,
                    form.staging.bias_has_heads ? problem.heads() : 1,
                    form.staging.bias_has_queries ? whole.queries : 1};
  }
  if (form.staging.dropout) problem.kept_scale = whole.dropout.kept_scale;
  return problem;
}

// Some whole samples, or some groups of one sample.
struct Slice {
  int64_t first_group;  // Counted through batch and groups.
  int64_t samples;
  int64_t groups;  // Of each sample.
  CudnnAttention attention;
};

struct Slices {
  CudnnForm form;
  std::vector<Slice> slices;
  AttentionStager stager;

  Pointers PointersOf(const Launch& launch, int64_t group) const {
    const AttentionGeometry& whole = form.geometry;
    const bool backward = form.backward;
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

  // Takes the staged tensors from the workspace, and points cuDNN at them.
  absl::StatusOr<StagedSlice> Stage(const Launch& launch, const Slice& slice,
                                    std::span<std::byte>& workspace, Pointers& pointers) const {
    const AttentionGeometry& whole = form.geometry;
    const Pointers first = PointersOf(launch, 0);
    StagedSlice staged = {whole,
                          form.staging,
                          form.backward,
                          slice.first_group * whole.heads_per_group,
                          slice.samples,
                          slice.groups * whole.heads_per_group,
                          launch.counters,
                          launch.Input<bool>(whole.key_mask),
                          launch.Input<void>(whole.segment_ids),
                          launch.Input<float>(whole.bias),
                          launch.Input<float>(whole.sinks),
                          static_cast<float*>(first[kLogSumExp])};
    if (form.backward) {
      staged.dk = {launch.outputs[whole.GradientOutput(1)], true};
      staged.dv = {launch.outputs[whole.GradientOutput(2)], true};
      staged.score_gradients = launch.Output<float>(whole.dscores);
    } else {
      staged.y = {launch.outputs[0], true};
    }
    const int64_t row_bytes = staged.padded_keys() * SizeOf(DType::kBF16);
    const int64_t lengths_bytes = form.has_lengths ? slice.samples * SizeOf(DType::kI32) : 0;
    for (const auto& [tensor, bytes] :
         {std::pair(kBias, staged.staged_bias_rows() * row_bytes),
          {kDropoutMask, form.staging.dropout ? staged.rows() * row_bytes : 0},
          {kDbias, form.staging.dscores ? staged.rows() * row_bytes : 0},
          {kLogSumExp, staged.rows() * SizeOf(DType::kF32)},
          {kQueryLengths, lengths_bytes},
          {kKeyLengths, lengths_bytes}}) {
      TROUPE_ASSIGN_OR_RETURN(pointers[tensor], TakeScratch(workspace, bytes));
    }
    staged.staged_bias = {pointers[kBias], true};
    staged.dropout_mask = {pointers[kDropoutMask], true};
    staged.staged_score_gradients = {pointers[kDbias], true};
    staged.staged_log_sum_exp = static_cast<float*>(pointers[kLogSumExp]);
    staged.query_lengths = static_cast<int32_t*>(pointers[kQueryLengths]);
    staged.key_lengths = static_cast<int32_t*>(pointers[kKeyLengths]);
    return staged;
  }

  absl::Status Run(const Launch& launch) const {
    for (const Slice& slice : slices) {
      std::span<std::byte> workspace = launch.workspace;
      Pointers pointers = PointersOf(launch, slice.first_group);
      StagedSlice staged;
      if (form.stages) {
        TROUPE_ASSIGN_OR_RETURN(staged, Stage(launch, slice, workspace, pointers));
        TROUPE_RETURN_IF_ERROR(stager.Before(*launch.stream, staged));
      }
      TROUPE_ASSIGN_OR_RETURN(void* scratch,
                              TakeScratch(workspace, slice.attention.workspace_bytes));
      TROUPE_RETURN_IF_ERROR(
          slice.attention.start(pointers, scratch, NativeStream(*launch.stream)));
      if (form.stages) TROUPE_RETURN_IF_ERROR(stager.After(*launch.stream, staged));
    }
    return absl::OkStatus();
  }
};

class AttentionFactory {
 public:
  explicit AttentionFactory(std::shared_ptr<CudnnLibrary> library) : library_(std::move(library)) {}

  KernelOrError NewKernel(const KernelSpec& spec) {
    const CudnnForm form(spec);
    const auto new_tiled = form.backward ? NewTiledAttentionBackward : NewTiledAttention;
    TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> tiled, new_tiled(spec, false));
    if (!form.applies) return tiled;

    const std::scoped_lock lock(library_->mutex);
    absl::StatusOr<Slices> slices = PrepareFewestSlices(form, WorkspaceOf(spec));
    LibraryContext& context = *library_->context;
    if (!slices.ok()) {
      TROUPE_RETURN_IF_ERROR(NoteTiled(context.fallbacks(), slices.status().message()));
      return tiled;
    }
    if (const int64_t count = std::ssize(slices->slices); count > 1) {
      const AttentionGeometry& whole = form.geometry;
      TROUPE_RETURN_IF_ERROR(context.NoteIfSlicesAreSmall(
          "attention",
          whole.batch * whole.heads / count * DivideRoundingUp(whole.keys, kCudnnKeyTile)));
    }
    std::unique_ptr<Kernel> mend;
    if (form.mends_blind) {
      TROUPE_ASSIGN_OR_RETURN(mend, new_tiled(spec, true));
    }
    return KernelFrom([library = library_, slices = *std::move(slices), tiled = std::move(tiled),
                       mend = std::move(mend)](const Launch& launch) {
      if (!slices.Takes(launch)) {
        TROUPE_RETURN_IF_ERROR(
            NoteTiled(library->context->fallbacks(), "an operand is not aligned to 16 bytes"));
        return tiled->Run(launch);
      }
      const std::scoped_lock running(library->mutex);
      TROUPE_RETURN_IF_ERROR(slices.Run(launch));
      return mend != nullptr ? mend->Run(launch) : absl::OkStatus();
    });
  }

 private:
  absl::StatusOr<Slices> PrepareFewestSlices(const CudnnForm& form, int64_t workspace_bytes) {
    if (!form.obstacle.empty()) return absl::UnimplementedError(form.obstacle);
    TROUPE_RETURN_IF_ERROR(library_->Start());
    // Building a plan is slow, so start from the size that should fit.
    for (int64_t groups = form.GroupsWithin(workspace_bytes);; groups /= 2) {
      absl::StatusOr<Slices> slices = PrepareSlices(form, groups, workspace_bytes);
      if (!absl::IsResourceExhausted(slices.status()) || groups == 1) return slices;
    }
  }

  absl::StatusOr<Slices> PrepareSlices(const CudnnForm& form, int64_t most_groups,
                                       int64_t workspace_bytes) {
    const int64_t room = workspace_bytes - form.StagedBytes(most_groups);
    if (room < 0) {
      return absl::ResourceExhaustedError(
          absl::StrCat("its masks need ", FormatBytes(form.StagedBytes(most_groups)),
                       " of workspace, and it has ", FormatBytes(workspace_bytes)));
    }
    const AttentionGeometry& whole = form.geometry;
    Slices all = {form};
    for (const Run& samples :
         EvenRuns(whole.batch, DivideRoundingUp(whole.batch, form.SamplesOf(most_groups)))) {
      for (const Run& groups :
           EvenRuns(whole.groups, DivideRoundingUp(whole.groups, most_groups))) {
        Problem problem = ProblemOf(form, samples.length, groups.length);
        problem.workspace_limit = room;
        TROUPE_ASSIGN_OR_RETURN(CudnnAttention attention,
                                plans_.Get(problem, [&] { return Build(problem); }));
        all.slices.push_back({samples.first * whole.groups + groups.first, samples.length,
                              groups.length, std::move(attention)});
      }
    }
    return all;
  }

  absl::StatusOr<CudnnAttention> Build(const Problem& problem) const {
    const LibraryContext& context = *library_->context;
    TROUPE_ASSIGN_OR_RETURN(CudnnAttention attention,
                            CudnnAttention::Prepare(library_->handle.get(), problem));
    void* const placeholder = context.Placeholder(kVectorAlignment);
    Pointers pointers = {};
    std::fill_n(pointers.begin(), problem.backward ? kQueryLengths : kDy, placeholder);
    if (problem.has_lengths) pointers[kQueryLengths] = pointers[kKeyLengths] = placeholder;
    if (problem.bias) pointers[kBias] = placeholder;
    if (problem.kept_scale) pointers[kDropoutMask] = placeholder;
    if (problem.has_dbias) pointers[kDbias] = placeholder;
    context.Preload([&](cudaStream_t stream) {
      return attention.start(pointers, context.Placeholder(kBufferAlignment), stream);
    });
    return attention;
  }

  std::shared_ptr<CudnnLibrary> library_;
  PlanCache<Problem, CudnnAttention> plans_;
};

}  // namespace

void AddAttentionKernels(KernelTable& table, const std::shared_ptr<CudnnLibrary>& library) {
  const auto factory = std::make_shared<AttentionFactory>(library);
  const auto new_kernel = [=](const KernelSpec& spec) { return factory->NewKernel(spec); };
  AddAttentionKinds(table, kF32OrBF16, new_kernel, new_kernel);
}

}  // namespace troupe::cuda
