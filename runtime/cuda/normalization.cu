// RMS norm is layer norm with no mean, so a null `mean` selects it throughout.

#include "job/kinds/layers.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/packet.cuh"
#include "runtime/cuda/reducer.cuh"
#include "runtime/kernels/norm_operands.h"
#include "runtime/kernels/reduction.h"

namespace troupe::cuda {
namespace {

// Later passes find the row in the cache, and the variance of centred values keeps its precision.
__global__ void Normalize(Teams teams, int64_t width, float epsilon, NormOperands in) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t start = team.task * width;
    FloatPointer x = in.x + start;
    if (in.addend) {
      ForEachPacket(team, width, [&](Lanes lanes) {
        Packet sum = lanes.Load(x);
        const Packet addend = lanes.Load(in.addend + start);
        ForEachLane([&](int i) { sum.at[i] += addend.at[i]; });
        lanes.Store(sum, in.sum + start);
      });
      x = in.sum + start;
    }
    float center = 0;
    if (in.mean != nullptr) {
      ForEachPacket(team, width, [&](Lanes lanes) {
        const Packet values = lanes.Load(x);
        ForEachLane([&](int i) { center += values.at[i]; });
      });
      center = team.Sum(center) / static_cast<float>(width);
      if (team.leads()) in.mean[team.task] = center;
    }
    float squares = 0;
    ForEachPacket(team, width, [&](Lanes lanes) {
      const Packet values = lanes.Load(x, center);
      ForEachLane([&](int i) { squares += (values.at[i] - center) * (values.at[i] - center); });
    });
    const float inverse = 1 / sqrtf(team.Sum(squares) / static_cast<float>(width) + epsilon);
    if (team.leads()) in.inverse_deviation[team.task] = inverse;
    ForEachPacket(team, width, [&](Lanes lanes) {
      Packet y = lanes.Load(x);
      const Packet weight = lanes.Load(in.weight);
      const Packet bias = in.bias ? lanes.Load(in.bias) : Packet();
      ForEachLane(
          [&](int i) { y.at[i] = (y.at[i] - center) * inverse * weight.at[i] + bias.at[i]; });
      lanes.Store(y, in.y + start);
    });
  });
}

// The Source for the gradient of the weight or, without `normalized`, of the bias.
struct ParameterTerms {
  using Value = float;
  NormOperands in;
  int64_t width;
  bool normalized;

  __device__ float operator()(int64_t column, int64_t row) const {
    const int64_t at = row * width + column;
    if (!normalized) return in.dy[at];
    const float center = in.mean == nullptr ? 0 : in.mean[row];
    return in.dy[at] * ((in.x[at] - center) * in.inverse_deviation[row]);
  }
};

__global__ void InputGradient(Teams teams, int64_t width, NormOperands in) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t start = team.task * width;
    const float center = in.mean == nullptr ? 0 : in.mean[team.task];
    const float inverse = in.inverse_deviation[team.task];
    // Both are 0 past the end of the row.
    Packet normal;
    Packet gradient;
    const auto load = [&](Lanes lanes) {
      normal = lanes.Load(in.x + start, center);
      gradient = lanes.Load(in.dy + start);
      const Packet weight = lanes.Load(in.weight);
      ForEachLane([&](int i) {
        normal.at[i] = (normal.at[i] - center) * inverse;
        gradient.at[i] *= weight.at[i];
      });
    };
    float sum = 0;
    float dot = 0;
    ForEachPacket(team, width, [&](Lanes lanes) {
      load(lanes);
      ForEachLane([&](int i) {
        sum += gradient.at[i];
        dot += gradient.at[i] * normal.at[i];
      });
    });
    const float through_mean = in.mean == nullptr ? 0 : team.Sum(sum) / static_cast<float>(width);
    const float through_deviation = team.Sum(dot) / static_cast<float>(width);
    ForEachPacket(team, width, [&](Lanes lanes) {
      load(lanes);
      Packet dx = in.addend ? lanes.Load(in.addend + start) : Packet();
      ForEachLane([&](int i) {
        dx.at[i] += inverse * (gradient.at[i] - through_mean - normal.at[i] * through_deviation);
      });
      lanes.Store(dx, in.dx + start);
    });
  });
}

KernelOrError NewNorm(const KernelSpec& spec) {
  const GpuFunction normalize(Normalize);
  const AxisSplit rows = SplitAtLastAxis(spec.inputs[0].shape);
  const Teams teams = Teams::ForRows(rows.outer, rows.size);
  const auto epsilon = static_cast<float>(spec.op.As<ops::Norm>().eps);
  return KernelFrom([=, binder = NormBinder(spec)](const Launch& launch) {
    return normalize.Start(*launch.stream, teams.blocks(), teams, rows.size, epsilon,
                           binder.Forward(launch));
  });
}

KernelOrError NewNormBackward(const KernelSpec& spec) {
  const GpuFunction input_gradient(InputGradient);
  const AxisSplit rows = SplitAtLastAxis(spec.inputs[0].shape);
  const Teams teams = Teams::ForRows(rows.outer, rows.size);
  const Reducer<Plus, ParameterTerms> columns(rows.size, rows.outer, Adjacent::kOutputs);
  return KernelFrom([=, binder = NormBinder(spec)](const Launch& launch) {
    Stream& stream = *launch.stream;
    const NormOperands in = binder.Backward(launch);
    TROUPE_RETURN_IF_ERROR(input_gradient.Start(stream, teams.blocks(), teams, rows.size, in));
    if (in.dbias != nullptr) {
      TROUPE_RETURN_IF_ERROR(
          columns.Run(stream, launch.workspace, {in, rows.size, false}, in.dbias));
    }
    return columns.Run(stream, launch.workspace, {in, rows.size, true}, in.dweight);
  });
}

}  // namespace

void AddNormalizationKernels(KernelTable& table) { AddNormKinds(table, NewNorm, NewNormBackward); }

}  // namespace troupe::cuda
