// RMS norm is layer norm with no mean, so a null `mean` selects it throughout.

#include "runtime/cuda/families.h"
#include "runtime/cuda/reducer.cuh"
#include "runtime/kernels/reduction.h"

namespace troupe::cuda {
namespace {

// Later passes find the row in the cache, and the variance of centred values keeps its precision.
__global__ void Normalize(Teams teams, int64_t width, float epsilon, const float* __restrict__ x,
                          const float* __restrict__ weight, const float* __restrict__ bias,
                          float* __restrict__ y, float* __restrict__ mean,
                          float* __restrict__ inverse_deviation) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t start = team.task * width;
    float center = 0;
    if (mean != nullptr) {
      team.ForEach(width, [&](int64_t i) { center += x[start + i]; });
      center = team.Sum(center) / static_cast<float>(width);
      if (team.leads()) mean[team.task] = center;
    }
    float squares = 0;
    team.ForEach(width, [&](int64_t i) {
      const float centered = x[start + i] - center;
      squares += centered * centered;
    });
    const float inverse = 1 / sqrtf(team.Sum(squares) / static_cast<float>(width) + epsilon);
    if (team.leads()) inverse_deviation[team.task] = inverse;
    team.ForEach(width, [&](int64_t i) {
      y[start + i] =
          (x[start + i] - center) * inverse * weight[i] + (bias == nullptr ? 0 : bias[i]);
    });
  });
}

// What the backward pass reads. As a Source, it gives the terms of the weight's gradient.
struct BackwardInputs {
  using Value = float;
  int64_t width;
  const float* dy;
  const float* x;
  const float* weight;
  const float* mean;
  const float* inverse_deviation;

  __device__ float Center(int64_t row) const { return mean == nullptr ? 0 : mean[row]; }

  __device__ float operator()(int64_t column, int64_t row) const {
    const int64_t at = row * width + column;
    return dy[at] * ((x[at] - Center(row)) * inverse_deviation[row]);
  }
};

__global__ void InputGradient(Teams teams, BackwardInputs in, float* __restrict__ dx) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t start = team.task * in.width;
    const float center = in.Center(team.task);
    const float inverse = in.inverse_deviation[team.task];
    const auto normalized = [&](int64_t i) { return (in.x[start + i] - center) * inverse; };
    const auto gradient = [&](int64_t i) { return in.dy[start + i] * in.weight[i]; };
    float sum = 0;
    float dot = 0;
    team.ForEach(in.width, [&](int64_t i) {
      sum += gradient(i);
      dot += gradient(i) * normalized(i);
    });
    const auto width = static_cast<float>(in.width);
    const float through_mean = in.mean == nullptr ? 0 : team.Sum(sum) / width;
    const float through_deviation = team.Sum(dot) / width;
    team.ForEach(in.width, [&](int64_t i) {
      dx[start + i] = inverse * (gradient(i) - through_mean - normalized(i) * through_deviation);
    });
  });
}

KernelOrError NewNorm(const KernelSpec& spec) {
  const GpuFunction normalize(Normalize);
  const AxisSplit rows = SplitAtLastAxis(spec.inputs[0].shape);
  const Teams teams = Teams::ForRows(rows.outer, rows.size);
  const auto epsilon = static_cast<float>(spec.attributes.Real("eps"));
  const bool centered = spec.kind == "layer_norm";
  const bool has_bias = spec.inputs.size() == 3;
  return KernelFrom([=](const Launch& launch) {
    return normalize.Start(*launch.stream, teams.blocks(), teams, rows.size, epsilon,
                           launch.Input<float>(0), launch.Input<float>(1),
                           has_bias ? launch.Input<float>(2) : nullptr, launch.Output<float>(0),
                           centered ? launch.Output<float>(1) : nullptr,
                           launch.Output<float>(centered ? 2 : 1));
  });
}

KernelOrError NewNormBackward(const KernelSpec& spec) {
  const GpuFunction input_gradient(InputGradient);
  const AxisSplit rows = SplitAtLastAxis(spec.inputs[0].shape);
  const Teams teams = Teams::ForRows(rows.outer, rows.size);
  const Reducer<Plus, BackwardInputs> weight_gradient(rows.size, rows.outer, Adjacent::kOutputs);
  const Reducer<Plus, Columns<float>> bias_gradient(rows.size, rows.outer, Adjacent::kOutputs);
  const bool centered = spec.kind == "layer_norm_backward";
  const bool has_bias = spec.outputs.size() == 3;
  return KernelFrom([=](const Launch& launch) {
    Stream& stream = *launch.stream;
    const BackwardInputs in = {.width = rows.size,
                               .dy = launch.Input<float>(0),
                               .x = launch.Input<float>(1),
                               .weight = launch.Input<float>(2),
                               .mean = centered ? launch.Input<float>(3) : nullptr,
                               .inverse_deviation = launch.Input<float>(centered ? 4 : 3)};
    TROUPE_RETURN_IF_ERROR(
        input_gradient.Start(stream, teams.blocks(), teams, in, launch.Output<float>(0)));
    if (has_bias) {
      TROUPE_RETURN_IF_ERROR(
          bias_gradient.Run(stream, launch.workspace, {in.dy, in.width}, launch.Output<float>(2)));
    }
    return weight_gradient.Run(stream, launch.workspace, in, launch.Output<float>(1));
  });
}

}  // namespace

void AddNormalizationKernels(KernelTable& table) {
  table.Add("layer_norm", NewNorm);
  table.Add("layer_norm_backward", NewNormBackward);
  table.Add("rms_norm", NewNorm);
  table.Add("rms_norm_backward", NewNormBackward);
}

}  // namespace troupe::cuda
