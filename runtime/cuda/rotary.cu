#include <cmath>

#include "job/kinds/layers.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/grid.cuh"
#include "runtime/cuda/ids.cuh"
#include "runtime/kernels/float_pointer.h"
#include "runtime/kernels/rotary_geometry.h"

namespace troupe::cuda {
namespace {

constexpr int64_t AngleCount(const RotaryGeometry& geometry) {
  return geometry.batch * geometry.time * geometry.pairs;
}

// An angle is worked out in double, which is slow, so a thread turns its pair in every head.
__global__ void Rotate(RotaryGeometry geometry, FloatPointer x, Ids positions, FloatPointer y) {
  ForEachElement(AngleCount(geometry), [&](int64_t i) {
    const int64_t pair = i % geometry.pairs;
    const int64_t time = i / geometry.pairs % geometry.time;
    const int64_t sample = i / geometry.pairs / geometry.time;
    const int64_t position = positions[sample * geometry.position_batch_stride + time];
    double sine = 0;
    double cosine = 0;
    sincos(static_cast<double>(position) * geometry.Frequency(pair), &sine, &cosine);
    for (int64_t head = 0; head < geometry.heads; ++head) {
      const int64_t row = geometry.Row(sample, head, time);
      const float first = x[row + geometry.First(pair)];
      const float second = x[row + geometry.Second(pair)];
      y.Set(row + geometry.First(pair),
            first * static_cast<float>(cosine) - second * static_cast<float>(sine));
      y.Set(row + geometry.Second(pair),
            second * static_cast<float>(cosine) + first * static_cast<float>(sine));
    }
  });
}

KernelOrError NewRotary(const KernelSpec& spec) {
  const GpuFunction rotate(Rotate);
  const RotaryGeometry geometry = PlanRotary(spec);
  const DType dtype = spec.inputs[1].dtype;
  return KernelFrom([=, float_operands = FloatOperands(spec)](const Launch& launch) {
    return rotate.Start(*launch.stream, BlocksForElements(AngleCount(geometry)), geometry,
                        float_operands.Input(launch, 0), {launch.inputs[1], dtype},
                        float_operands.Output(launch, 0));
  });
}

}  // namespace

void AddRotaryKernel(KernelTable& table) {
  table.Add(ops::kRotary, {{kF32OrBF16, kIntegers}, {kF32OrBF16}}, NewRotary);
}

}  // namespace troupe::cuda
