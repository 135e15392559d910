// RMS norm is layer norm with no mean, so a null `mean` selects it throughout.

#include "job/kinds/layers.h"
#include "runtime/cuda/columns.cuh"
#include "runtime/cuda/families.h"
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

// A team sums along a row, and then finds its own columns of that row in the cache. Where rows are
// wider than a block, each panel's team does those sums again.
__global__ void Gradients(ColumnTiling tiling, NormOperands in, SumTargets targets) {
  ForEachStrip(tiling, [&](const Strip& strip) {
    Packet dweight;
    Packet dbias;
    Packet column_sums;
    strip.ForEachRowInTeams([&](const Team& team) {
      const int64_t start = team.task * tiling.width;
      const float center = in.mean == nullptr ? 0 : in.mean[team.task];
      const float inverse = in.inverse_deviation[team.task];
      // All are 0 past the end of the row.
      Packet normal;
      Packet dy;
      Packet gradient;
      const auto load = [&](Lanes lanes) {
        normal = lanes.Load(in.x + start, center);
        dy = lanes.Load(in.dy + start);
        gradient = lanes.Load(in.weight);
        ForEachLane([&](int i) {
          normal.at[i] = (normal.at[i] - center) * inverse;
          gradient.at[i] *= dy.at[i];
        });
      };
      float sum = 0;
      float dot = 0;
      ForEachPacket(team, tiling.width, [&](Lanes lanes) {
        load(lanes);
        ForEachLane([&](int i) {
          sum += gradient.at[i];
          dot += gradient.at[i] * normal.at[i];
        });
      });
      const auto width = static_cast<float>(tiling.width);
      const float through_mean = in.mean == nullptr ? 0 : team.Sum(sum) / width;
      const float through_deviation = team.Sum(dot) / width;
      if (team.spare || strip.columns.count == 0) return;
      if (tiling.panels > 1) load(strip.columns);
      const Lanes own = strip.In(team.task);
      Packet dx = in.addend ? own.Load(in.addend) : Packet();
      ForEachLane([&](int i) {
        dx.at[i] += inverse * (gradient.at[i] - through_mean - normal.at[i] * through_deviation);
        dweight.at[i] += dy.at[i] * normal.at[i];
        dbias.at[i] += dy.at[i];
        column_sums.at[i] += dx.at[i];
      });
      own.Store(dx, in.dx);
      if (in.bf16_copy) own.Store(dx, in.bf16_copy);
    });
    strip.StoreSums(dweight, targets.of[0]);
    strip.StoreSums(dbias, targets.of[1]);
    strip.StoreSums(column_sums, targets.of[2]);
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
  const GpuFunction gradients(Gradients);
  const ColumnSums sums(ColumnTiling::Of(spec.inputs[0].shape, true));
  return KernelFrom([=, binder = NormBinder(spec)](const Launch& launch) {
    const NormOperands in = binder.Backward(launch);
    return sums.Run(launch, {{in.dweight, in.dbias, in.column_sums}},
                    [&](const SumTargets& targets) {
                      return gradients.Start(*launch.stream, sums.tiling().blocks(), sums.tiling(),
                                             in, targets);
                    });
  });
}

}  // namespace

void AddNormalizationKernels(KernelTable& table) { AddNormKinds(table, NewNorm, NewNormBackward); }

}  // namespace troupe::cuda
