#include "job/kinds/sources.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/grid.cuh"
#include "runtime/kernels/element_rules.h"

namespace troupe::cuda {
namespace {

__global__ void Uniform(DropoutMask place, int64_t count, const StepCounters* counters,
                        float* __restrict__ y) {
  ForEachElement(count, [&](int64_t i) { y[i] = DrawUniform(place, i, *counters); });
}

KernelOrError NewUniform(const KernelSpec& spec) {
  const GpuFunction uniform(Uniform);
  const DropoutMask place = PlanDropoutMask(spec.outputs[0], 0, spec.op.As<ops::Uniform>().random);
  const int64_t count = ElementCount(spec.outputs[0].shape);
  return KernelFrom([=](const Launch& launch) {
    return uniform.Start(*launch.stream, BlocksForElements(count), place, count, launch.counters,
                         launch.Output<float>(0));
  });
}

}  // namespace

void AddUniformKernel(KernelTable& table) { table.Add(ops::kUniform, NewUniform); }

}  // namespace troupe::cuda
