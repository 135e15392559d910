#include <cfloat>

#include "runtime/cuda/families.h"
#include "runtime/cuda/lines.cuh"

namespace troupe::cuda {
namespace {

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
__device__ __forceinline__ Exponentials SumExponentials(const Team& team, const Lines& lines,
                                                        const float* line) {
  float peak = -FLT_MAX;  // Finite, so that minus infinity adds nothing.
  float sum = 0;
  team.ForEach(lines.size, [&](int64_t i) {
    const float value = line[i * lines.inner];
    const float ratio = value > peak ? expf(peak - value) : ExpBelow(value, peak);
    sum = value > peak ? sum * ratio + 1 : sum + ratio;
    peak = fmaxf(peak, value);
  });
  const float team_peak = team.Max(peak);
  return {team_peak, team.Sum(sum * ExpBelow(peak, team_peak))};
}

__global__ void LogSumExp(Teams teams, Lines lines, const float* __restrict__ x,
                          float* __restrict__ y) {
  teams.ForEachTask([&](const Team& team) {
    const Exponentials total = SumExponentials(team, lines, x + lines.At(team.task, 0));
    if (team.leads()) y[team.task] = total.peak + logf(total.sum);
  });
}

__global__ void Softmax(Teams teams, Lines lines, const float* __restrict__ x,
                        float* __restrict__ y) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t start = lines.At(team.task, 0);
    const Exponentials total = SumExponentials(team, lines, x + start);
    const float inverse = 1 / total.sum;
    team.ForEach(lines.size, [&](int64_t i) {
      const int64_t at = start + i * lines.inner;
      y[at] = expf(x[at] - total.peak) * inverse;
    });
  });
}

__global__ void SoftmaxBackward(Teams teams, Lines lines, const float* __restrict__ dy,
                                const float* __restrict__ y, float* __restrict__ dx) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t start = lines.At(team.task, 0);
    float dot = 0;
    team.ForEach(lines.size, [&](int64_t i) {
      const int64_t at = start + i * lines.inner;
      dot += dy[at] * y[at];
    });
    dot = team.Sum(dot);
    team.ForEach(lines.size, [&](int64_t i) {
      const int64_t at = start + i * lines.inner;
      dx[at] = y[at] * (dy[at] - dot);
    });
  });
}

using ForwardFunction = GpuFunction<Teams, Lines, const float*, float*>;

KernelOrError NewForward(ForwardFunction function, const Lines& lines) {
  return KernelFrom([=, teams = lines.teams()](const Launch& launch) {
    return function.Start(*launch.stream, teams.blocks(), teams, lines, launch.Input<float>(0),
                          launch.Output<float>(0));
  });
}

KernelOrError NewLogSumExp(const KernelSpec& spec) {
  return NewForward(ForwardFunction(LogSumExp), {SplitAtLastAxis(spec.inputs[0].shape)});
}

KernelOrError NewSoftmax(const KernelSpec& spec) {
  return NewForward(ForwardFunction(Softmax), LinesOf(spec.inputs[0], spec.attributes));
}

KernelOrError NewSoftmaxBackward(const KernelSpec& spec) {
  const GpuFunction function(SoftmaxBackward);
  const Lines lines = LinesOf(spec.inputs[0], spec.attributes);
  return KernelFrom([=, teams = lines.teams()](const Launch& launch) {
    return function.Start(*launch.stream, teams.blocks(), teams, lines, launch.Input<float>(0),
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
