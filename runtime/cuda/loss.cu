#include <algorithm>

#include "job/kinds/losses.h"
#include "runtime/cuda/exponentials.cuh"
#include "runtime/cuda/families.h"
#include "runtime/cuda/ids.cuh"
#include "runtime/cuda/reducer.cuh"

namespace troupe::cuda {
namespace {

int64_t IgnoredLabel(const KernelSpec& spec) {
  return spec.op.As<ops::CrossEntropy>().ignore_index;
}

// A shard of logits with its labels. Bind adds a launch's pointers.
struct LabelledLogits {
  IdRange classes;
  IdRange all_classes;
  int64_t row_length;  // The classes, and any padding.
  int64_t rows;
  int64_t ignored;
  float smoothing;
  Ids labels;
  FloatPointer logits;

  // The labels are the input after the logits.
  LabelledLogits(const KernelSpec& spec, size_t input)
      : classes{spec.inputs[input].start.back(),
                spec.op.As<ops::CrossEntropy>().classes.value_or(spec.inputs[input].shape.back())},
        all_classes{0, spec.op.As<ops::CrossEntropy>().classes.value_or(
                           spec.inputs[input].logical_shape.back())},
        row_length(spec.inputs[input].shape.back()),
        rows(ElementCount(spec.inputs[input + 1].shape)),
        ignored(IgnoredLabel(spec)),
        smoothing(static_cast<float>(spec.op.As<ops::CrossEntropy>().label_smoothing)),
        labels{nullptr, spec.inputs[input + 1].dtype},
        logits{nullptr, spec.inputs[input].dtype == DType::kBF16} {}

  LabelledLogits Bind(const Launch& launch, size_t input) const {
    LabelledLogits bound = *this;
    bound.logits.data = launch.inputs[input];
    bound.labels.data = launch.inputs[input + 1];
    return bound;
  }

  __device__ FloatPointer Row(int64_t row) const { return logits + row * row_length; }
  __device__ bool Holds(int64_t label) const { return label != ignored && classes.Holds(label); }
  __device__ bool Counts(int64_t label) const {
    return label != ignored && all_classes.Holds(label);
  }
  // The logit at a row's label, if that is in this shard.
  __device__ float Chosen(int64_t row) const {
    return Holds(labels[row]) ? Row(row)[labels[row] - classes.first] : 0;
  }
  // The part of a row's target that smoothing gives to every class.
  __device__ float EvenShare() const { return smoothing / static_cast<float>(all_classes.count); }
};

struct RowLosses {
  using Value = float;
  LabelledLogits in;
  const float* log_sum_exp;

  __device__ float operator()(int64_t /*output*/, int64_t row) const {
    return in.Holds(in.labels[row]) ? log_sum_exp[row] - in.Chosen(row) : 0;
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

// Every thread of the block calls it.
__device__ __forceinline__ float TokenLoss(const Team& team, const LabelledLogits& in,
                                           float log_sum_exp, float chosen) {
  const int64_t label = in.labels[team.task];
  float loss = in.Holds(label) ? (1 - in.smoothing) * (log_sum_exp - chosen) : 0;
  // Without smoothing, a logit of minus infinity must not make the loss NaN.
  if (in.smoothing != 0) {
    float sum = 0;
    ForEachPacket(team, in.classes.count, [&](Lanes lanes) {
      const Packet logits = lanes.Load(in.Row(team.task), log_sum_exp);
      ForEachLane([&](int i) { sum += log_sum_exp - logits.at[i]; });
    });
    loss += in.EvenShare() * team.Sum(sum);
  }
  return in.Counts(label) ? loss : 0;
}

__global__ void TokenLosses(Teams teams, LabelledLogits in, const float* __restrict__ log_sum_exp,
                            float* __restrict__ losses) {
  teams.ForEachTask([&](const Team& team) {
    const float loss = TokenLoss(team, in, log_sum_exp[team.task], in.Chosen(team.task));
    if (team.leads()) losses[team.task] = loss;
  });
}

// What a kernel that writes the logits' gradient needs beside them. It may overwrite them.
struct Gradient {
  const float* dy = nullptr;
  int64_t dy_stride;  // 0 for a scalar.
  FloatPointer dlogits;

  explicit Gradient(const KernelSpec& spec)
      : dy_stride(spec.inputs[0].shape.empty() ? 0 : 1),
        dlogits{nullptr, spec.outputs[0].dtype == DType::kBF16} {}

  Gradient Bind(const Launch& launch) const {
    Gradient bound = *this;
    bound.dy = launch.Input<float>(0);
    bound.dlogits.data = launch.outputs[0];
    return bound;
  }

  __device__ __forceinline__ void Write(const Team& team, const LabelledLogits& in,
                                        float log_sum_exp) const {
    const int64_t label = in.labels[team.task];
    const int64_t written = in.Counts(label) ? in.classes.count : 0;
    const float scale = dy[team.task * dy_stride];
    const float even_share = in.EvenShare();
    ForEachPacket(team, in.row_length, [&](Lanes lanes) {
      Packet values = lanes.Load(in.Row(team.task));
      // Both count from the packet's start.
      const auto within = [&](int64_t column) {
        return static_cast<int>(std::clamp<int64_t>(column - lanes.first, -1, int64_t{kPacket}));
      };
      const int end = within(written);
      const int chosen = written > 0 ? within(label - in.classes.first) : -1;
      ForEachLane([&](int i) {
        const float target = even_share + (i == chosen ? 1 - in.smoothing : 0);
        values.at[i] = i < end ? scale * (FastExp(values.at[i] - log_sum_exp) - target) : 0;
      });
      lanes.Store(values, dlogits + team.task * in.row_length);
    });
  }
};

__global__ void LogitGradient(Teams teams, LabelledLogits in, const float* __restrict__ log_sum_exp,
                              Gradient gradient) {
  teams.ForEachTask([&](const Team& team) { gradient.Write(team, in, log_sum_exp[team.task]); });
}

// The second reading of a row finds it in the last-level cache.
__global__ void LossAndGradient(Teams teams, LabelledLogits in, Gradient gradient,
                                float* __restrict__ losses) {
  teams.ForEachTask([&](const Team& team) {
    const float chosen = team.spare ? 0 : in.Chosen(team.task);
    const float log_sum_exp = LogSumExpOf(team, in.Row(team.task), in.classes.count);
    const float loss = TokenLoss(team, in, log_sum_exp, chosen);
    if (team.leads()) losses[team.task] = loss;
    __syncthreads();  // Every member has read the label's logit before one overwrites it.
    gradient.Write(team, in, log_sum_exp);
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
    const FloatPointer logits = in.Row(team.task);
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
  const GpuFunction function(LogitGradient);
  const LabelledLogits in(spec, 1);
  const Teams teams = Teams::ForRows(in.rows, in.classes.count);
  return KernelFrom([=, gradient = Gradient(spec)](const Launch& launch) {
    return function.Start(*launch.stream, teams.blocks(), teams, in.Bind(launch, 1),
                          launch.Input<float>(3), gradient.Bind(launch));
  });
}

KernelOrError NewCrossEntropyAndGradient(const KernelSpec& spec) {
  const GpuFunction function(LossAndGradient);
  const LabelledLogits in(spec, 1);
  const IdCheck check(spec, 2, in.all_classes.count, in.ignored);
  const Teams teams = Teams::ForRows(in.rows, in.classes.count);
  return KernelFrom([=, gradient = Gradient(spec)](const Launch& launch) {
    TROUPE_RETURN_IF_ERROR(check.Run(launch));
    return function.Start(*launch.stream, teams.blocks(), teams, in.Bind(launch, 1),
                          gradient.Bind(launch), launch.Output<float>(1));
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
  table.Add(ops::kCrossEntropySum, {.inputs = {kF32OrBF16, kIntegers, kFloats}},
            NewCrossEntropySum);
  table.Add(ops::kCrossEntropyTokens, {.inputs = {kF32OrBF16, kIntegers, kFloats}},
            NewCrossEntropyTokens);
  table.Add(ops::kCrossEntropyBackward, {{kFloats, kF32OrBF16, kIntegers, kFloats}, {kF32OrBF16}},
            NewCrossEntropyBackward);
  table.Add(ops::kCrossEntropyAndGradient,
            {{kFloats, kF32OrBF16, kIntegers}, {kF32OrBF16, kFloats}}, NewCrossEntropyAndGradient);
  table.Add(ops::kCountLabels, {{kIntegers}, {kCount}}, NewCountLabels);
  table.Add(ops::kCountCorrect, {{kF32OrBF16, kIntegers}, {kCount}}, NewCountCorrect);
  table.Add(ops::kMeanDivisor, {.inputs = {kCount}}, NewMeanDivisor);
}

}  // namespace troupe::cuda
