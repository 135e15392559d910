#include "job/kinds/layers.h"
#include "job/kinds/reductions.h"
#include "runtime/cuda/exponentials.cuh"
#include "runtime/cuda/families.h"
#include "runtime/cuda/lines.cuh"

namespace troupe::cuda {
namespace {

__global__ void LogSumExp(Teams teams, int64_t length, FloatPointer x, float* __restrict__ y) {
  teams.ForEachTask([&](const Team& team) {
    const float result = LogSumExpOf(team, x + team.task * length, length);
    if (team.leads()) y[team.task] = result;
  });
}

__global__ void Softmax(Teams teams, Lines lines, const float* __restrict__ x,
                        float* __restrict__ y) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t start = lines.At(team.task, 0);
    Exponentials own;
    team.ForEach(lines.size, [&](int64_t i) {
      const float value = x[start + i * lines.inner];
      own.RaisePeak(value);
      own.sum += ExpBelow(value, own.peak);
    });
    const Exponentials total = own.OfTeam(team);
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

KernelOrError NewLogSumExp(const KernelSpec& spec) {
  const GpuFunction function(LogSumExp);
  const AxisSplit rows = SplitAtLastAxis(spec.inputs[0].shape);
  const Teams teams = Teams::ForRows(rows.outer, rows.size);
  return KernelFrom([=, float_operands = FloatOperands(spec)](const Launch& launch) {
    return function.Start(*launch.stream, teams.blocks(), teams, rows.size,
                          float_operands.Input(launch, 0), launch.Output<float>(0));
  });
}

KernelOrError NewSoftmax(const KernelSpec& spec) {
  const GpuFunction function(Softmax);
  const Lines lines = LinesOf(spec.inputs[0], spec.op.As<ops::Axis>().axis);
  return KernelFrom([=, teams = lines.teams()](const Launch& launch) {
    return function.Start(*launch.stream, teams.blocks(), teams, lines, launch.Input<float>(0),
                          launch.Output<float>(0));
  });
}

KernelOrError NewSoftmaxBackward(const KernelSpec& spec) {
  const GpuFunction function(SoftmaxBackward);
  const Lines lines = LinesOf(spec.inputs[0], spec.op.As<ops::Axis>().axis);
  return KernelFrom([=, teams = lines.teams()](const Launch& launch) {
    return function.Start(*launch.stream, teams.blocks(), teams, lines, launch.Input<float>(0),
                          launch.Input<float>(1), launch.Output<float>(0));
  });
}

}  // namespace

void AddSoftmaxKernels(KernelTable& table) {
  table.Add(ops::kLogSumExp, {.inputs = {kF32OrBF16}}, NewLogSumExp);
  table.Add(ops::kSoftmax, NewSoftmax);
  table.Add(ops::kSoftmaxBackward, NewSoftmaxBackward);
}

}  // namespace troupe::cuda
