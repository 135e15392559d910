#include <cfloat>

#include "runtime/cuda/families.h"
#include "runtime/cuda/team.cuh"
#include "runtime/kernels/reduction.h"

namespace troupe::cuda {
namespace {

// A line is the elements that differ only in their position along the axis.
Teams TeamsForLines(const AxisSplit& split) {
  const int64_t lines = split.outer * split.inner;
  return split.inner == 1 ? Teams::ForRows(lines, split.size)
                          : Teams::ForColumns(lines, split.size);
}

__device__ int64_t LineStart(const AxisSplit& split, int64_t line) {
  return line / split.inner * split.size * split.inner + line % split.inner;
}

// exp(value - peak), which is 1 even when both are infinite.
__device__ float ExpBelow(float value, float peak) {
  return expf(value == peak ? 0 : value - peak);
}

// The sum of a line's exponentials is sum * exp(peak).
struct Exponentials {
  float peak;
  float sum;
};

// Reads the line once, since a row of logits outgrows the caches.
__device__ __forceinline__ Exponentials SumExponentials(const Team& team, const AxisSplit& split,
                                                        const float* line) {
  float peak = -FLT_MAX;  // Finite, so that minus infinity adds nothing.
  float sum = 0;
  team.ForEach(split.size, [&](int64_t i) {
    const float value = line[i * split.inner];
    const float ratio = value > peak ? expf(peak - value) : ExpBelow(value, peak);
    sum = value > peak ? sum * ratio + 1 : sum + ratio;
    peak = fmaxf(peak, value);
  });
  const float team_peak = team.Max(peak);
  return {team_peak, team.Sum(sum * ExpBelow(peak, team_peak))};
}

__global__ void LogSumExp(Teams teams, AxisSplit split, const float* __restrict__ x,
                          float* __restrict__ y) {
  teams.ForEachTask([&](const Team& team) {
    const Exponentials total = SumExponentials(team, split, x + LineStart(split, team.task));
    if (team.leads()) y[team.task] = total.peak + logf(total.sum);
  });
}

__global__ void Softmax(Teams teams, AxisSplit split, const float* __restrict__ x,
                        float* __restrict__ y) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t start = LineStart(split, team.task);
    const Exponentials total = SumExponentials(team, split, x + start);
    const float inverse = 1 / total.sum;
    team.ForEach(split.size, [&](int64_t i) {
      const int64_t at = start + i * split.inner;
      y[at] = expf(x[at] - total.peak) * inverse;
    });
  });
}

__global__ void SoftmaxBackward(Teams teams, AxisSplit split, const float* __restrict__ dy,
                                const float* __restrict__ y, float* __restrict__ dx) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t start = LineStart(split, team.task);
    float dot = 0;
    team.ForEach(split.size, [&](int64_t i) {
      const int64_t at = start + i * split.inner;
      dot += dy[at] * y[at];
    });
    dot = team.Sum(dot);
    team.ForEach(split.size, [&](int64_t i) {
      const int64_t at = start + i * split.inner;
      dx[at] = y[at] * (dy[at] - dot);
    });
  });
}

using ForwardFunction = GpuFunction<Teams, AxisSplit, const float*, float*>;

KernelOrError NewForward(ForwardFunction function, const AxisSplit& split) {
  return KernelFrom([=, teams = TeamsForLines(split)](const Launch& launch) {
    return function.Start(*launch.stream, teams.blocks(), teams, split, launch.Input<float>(0),
                          launch.Output<float>(0));
  });
}

AxisSplit SplitAtAttribute(const KernelSpec& spec) {
  return SplitAtAxis(spec.inputs[0].shape, spec.attributes.Integer("axis"));
}

KernelOrError NewLogSumExp(const KernelSpec& spec) {
  return NewForward(ForwardFunction(LogSumExp), SplitAtLastAxis(spec.inputs[0].shape));
}

KernelOrError NewSoftmax(const KernelSpec& spec) {
  return NewForward(ForwardFunction(Softmax), SplitAtAttribute(spec));
}

KernelOrError NewSoftmaxBackward(const KernelSpec& spec) {
  const GpuFunction function(SoftmaxBackward);
  const AxisSplit split = SplitAtAttribute(spec);
  return KernelFrom([=, teams = TeamsForLines(split)](const Launch& launch) {
    return function.Start(*launch.stream, teams.blocks(), teams, split, launch.Input<float>(0),
                          launch.Input<float>(1), launch.Output<float>(0));
  });
}

}  // namespace

void AddSoftmaxKernels(KernelTable& table) {
  table.Add("log_sum_exp", NewLogSumExp);
  table.Add("softmax", NewSoftmax);
  table.Add("softmax_backward", NewSoftmaxBackward);
}

}  // namespace troupe::cuda
