#include <algorithm>

#include "runtime/cuda/families.h"
#include "runtime/cuda/ids.cuh"
#include "runtime/cuda/reducer.cuh"

namespace troupe::cuda {
namespace {

int64_t IgnoredLabel(const KernelSpec& spec) {
  return spec.attributes.Integer("ignore_index", -100);
}

// A shard of logits with its labels. Bind adds a launch's pointers.
struct LabelledLogits {
  IdRange classes;
  IdRange all_classes;
  int64_t rows;
  int64_t ignored;
  float smoothing;
  Ids labels;
  const float* logits = nullptr;

  // The labels are the input after the logits.
  LabelledLogits(const KernelSpec& spec, size_t input)
      : classes{spec.inputs[input].start.back(), spec.inputs[input].shape.back()},
        all_classes{0, spec.inputs[input].logical_shape.back()},
        rows(ElementCount(spec.inputs[input + 1].shape)),
        ignored(IgnoredLabel(spec)),
        smoothing(static_cast<float>(spec.attributes.Real("label_smoothing"))),
        labels{nullptr, spec.inputs[input + 1].dtype} {}

  LabelledLogits Bind(const Launch& launch, size_t input) const {
    LabelledLogits bound = *this;
    bound.logits = launch.Input<float>(input);
    bound.labels.data = launch.inputs[input + 1];
    return bound;
  }

  __device__ const float* Row(int64_t row) const { return logits + row * classes.count; }
  __device__ bool Holds(int64_t label) const { return label != ignored && classes.Holds(label); }
  __device__ bool Counts(int64_t label) const {
    return label != ignored && all_classes.Holds(label);
  }
  // The part of a row's target that smoothing gives to every class.
  __device__ float EvenShare() const { return smoothing / static_cast<float>(all_classes.count); }
};

struct RowLosses {
  using Value = float;
  LabelledLogits in;
  const float* log_sum_exp;

  __device__ float operator()(int64_t /*output*/, int64_t row) const {
    const int64_t label = in.labels[row];
    return in.Holds(label) ? log_sum_exp[row] - in.Row(row)[label - in.classes.first] : 0;
  }
};

struct CountedLabels {
  using Value = int64_t;
  Ids labels;
  int64_t ignored;

  __device__ int64_t operator()(int64_t /*output*/, int64_t row) const {
    return labels[row] != ignored ? 1 : 0;
  }
};

__global__ void TokenLosses(Teams teams, LabelledLogits in, const float* __restrict__ log_sum_exp,
                            float* __restrict__ losses) {
  teams.ForEachTask([&](const Team& team) {
    float loss = (1 - in.smoothing) * RowLosses{in, log_sum_exp}(0, team.task);
    // Without smoothing, a logit of minus infinity must not make the loss NaN.
    if (in.smoothing != 0) {
      const float* logits = in.Row(team.task);
      const float shift = log_sum_exp[team.task];
      float sum = 0;
      team.ForEach(in.classes.count, [&](int64_t i) { sum += shift - logits[i]; });
      loss += in.EvenShare() * team.Sum(sum);
    }
    if (team.leads()) losses[team.task] = in.Counts(in.labels[team.task]) ? loss : 0;
  });
}

// `dy_stride` is 0 for a scalar dy.
__global__ void LogitGradient(Teams teams, const float* __restrict__ dy, int64_t dy_stride,
                              LabelledLogits in, const float* __restrict__ log_sum_exp,
                              float* __restrict__ dlogits) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t label = in.labels[team.task];
    const bool counts = in.Counts(label);
    const float* logits = in.Row(team.task);
    const float shift = log_sum_exp[team.task];
    const float scale = dy[team.task * dy_stride];
    const float even_share = in.EvenShare();
    team.ForEach(in.classes.count, [&](int64_t i) {
      const float target = even_share + (in.classes.first + i == label ? 1 - in.smoothing : 0);
      dlogits[team.task * in.classes.count + i] =
          counts ? scale * (expf(logits[i] - shift) - target) : 0;
    });
  });
}

// Whether `logit` comes before `other` in a search for the first largest, where NaN is largest.
__device__ bool Beats(float logit, float other, bool is_earlier) {
  if (other != other) return logit != logit && is_earlier;
  return is_earlier ? !(logit < other) : !(logit <= other);
}

__global__ void AddCorrectRows(Teams teams, LabelledLogits in, unsigned long long* total) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t label = in.labels[team.task];
    const float* logits = in.Row(team.task);
    int beaten = in.Holds(label) ? 0 : 1;
    if (beaten == 0) {
      const float chosen = logits[label];
      team.ForEach(in.classes.count, [&](int64_t i) {
        if (Beats(logits[i], chosen, i < label)) beaten = 1;
      });
    }
    // Integers add up the same in any order.
    if (team.Sum(beaten) == 0 && team.leads()) atomicAdd(total, 1ULL);
  });
}

__global__ void MeanDivisor(const int64_t* count, float* divisor) {
  if (ThreadIndex() == 0) *divisor = *count > 1 ? static_cast<float>(*count) : 1;
}

KernelOrError NewCrossEntropySum(const KernelSpec& spec) {
  const LabelledLogits in(spec, 0);
  const IdCheck check(spec, 1, in.all_classes.count, in.ignored);
  const Reducer<Plus, RowLosses> sum(1, in.rows, Adjacent::kTerms);
  return KernelFrom([=](const Launch& launch) {
    TROUPE_RETURN_IF_ERROR(check.Run(launch));
    return sum.Run(*launch.stream, launch.workspace, {in.Bind(launch, 0), launch.Input<float>(2)},
                   launch.Output<float>(0));
  });
}

KernelOrError NewCrossEntropyTokens(const KernelSpec& spec) {
  const GpuFunction losses(TokenLosses);
  const LabelledLogits in(spec, 0);
  const IdCheck check(spec, 1, in.all_classes.count, in.ignored);
  const Teams teams = Teams::ForRows(in.rows, in.smoothing != 0 ? in.classes.count : 1);
  return KernelFrom([=](const Launch& launch) {
    TROUPE_RETURN_IF_ERROR(check.Run(launch));
    return losses.Start(*launch.stream, teams.blocks(), teams, in.Bind(launch, 0),
                        launch.Input<float>(2), launch.Output<float>(0));
  });
}

KernelOrError NewCrossEntropyBackward(const KernelSpec& spec) {
  const GpuFunction gradient(LogitGradient);
  const LabelledLogits in(spec, 1);
  const Teams teams = Teams::ForRows(in.rows, in.classes.count);
  const int64_t dy_stride = spec.inputs[0].shape.empty() ? 0 : 1;
  return KernelFrom([=](const Launch& launch) {
    return gradient.Start(*launch.stream, teams.blocks(), teams, launch.Input<float>(0), dy_stride,
                          in.Bind(launch, 1), launch.Input<float>(3), launch.Output<float>(0));
  });
}

KernelOrError NewCountLabels(const KernelSpec& spec) {
  const Reducer<Plus, CountedLabels> sum(1, ElementCount(spec.inputs[0].shape), Adjacent::kTerms);
  const DType dtype = spec.inputs[0].dtype;
  const int64_t ignored = IgnoredLabel(spec);
  return KernelFrom([=](const Launch& launch) {
    return sum.Run(*launch.stream, launch.workspace, {{launch.inputs[0], dtype}, ignored},
                   launch.Output<int64_t>(0));
  });
}

KernelOrError NewCountCorrect(const KernelSpec& spec) {
  const GpuFunction add(AddCorrectRows);
  const LabelledLogits in(spec, 0);
  const Teams teams = Teams::ForRows(in.rows, in.classes.count);
  return KernelFrom([=](const Launch& launch) {
    auto* total = launch.Output<unsigned long long>(0);
    TROUPE_RETURN_IF_ERROR(FillWithZeros(*launch.stream, total, sizeof(*total)));
    return add.Start(*launch.stream, teams.blocks(), teams, in.Bind(launch, 0), total);
  });
}

KernelOrError NewMeanDivisor(const KernelSpec& /*spec*/) {
  return KernelFrom([divisor = GpuFunction(MeanDivisor)](const Launch& launch) {
    return divisor.Start(*launch.stream, 1, launch.Input<int64_t>(0), launch.Output<float>(0));
  });
}

}  // namespace

void AddLossKernels(KernelTable& table) {
  constexpr DTypeSet kCount = Only(DType::kI64);
  table.Add("cross_entropy_sum", {.inputs = {kFloats, kIntegers, kFloats}}, NewCrossEntropySum);
  table.Add("cross_entropy_tokens", {.inputs = {kFloats, kIntegers, kFloats}},
            NewCrossEntropyTokens);
  table.Add("cross_entropy_backward", {.inputs = {kFloats, kFloats, kIntegers, kFloats}},
            NewCrossEntropyBackward);
  table.Add("count_labels", {{kIntegers}, {kCount}}, NewCountLabels);
  table.Add("count_correct", {{kFloats, kIntegers}, {kCount}}, NewCountCorrect);
  table.Add("mean_divisor", {.inputs = {kCount}}, NewMeanDivisor);
}

}  // namespace troupe::cuda
