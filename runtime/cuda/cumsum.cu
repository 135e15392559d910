#include <algorithm>

#include "job/kinds/reductions.h"
#include "runtime/cuda/element_types.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/lines.cuh"

namespace troupe::cuda {
namespace {

// The sum of `value` over the members before this one. Every thread of the block calls it.
template <typename T>
__device__ T SumOfEarlierMembers(const Team& team, T value) {
  __shared__ T values[kBlockThreads];
  __syncthreads();  // The last call's readers are done.
  values[ThreadIndex()] = value;
  __syncthreads();
  const int leader = ThreadIndex() & ~team.mask;
  const int spacing = team.mask & -team.mask;
  T sum = 0;
  for (int member = 0; member < team.member; ++member) sum += values[leader + member * spacing];
  return sum;
}

// Each member takes a run of the line, and reads it twice: for its total, and for its running sums.
template <typename T>
__global__ void Cumsum(Teams teams, Lines lines, bool reverse, const T* __restrict__ x,
                       T* __restrict__ y) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t first = lines.At(team.task, reverse ? lines.size - 1 : 0);
    const int64_t stride = reverse ? -lines.inner : lines.inner;
    const int64_t run = DivideRoundingUp(lines.size, team.size);
    const int64_t begin = team.member * run;
    const int64_t end = team.spare ? 0 : std::min(begin + run, lines.size);
    T sum = 0;
    for (int64_t i = begin; i < end; ++i) sum += x[first + i * stride];
    sum = SumOfEarlierMembers(team, sum);
    for (int64_t i = begin; i < end; ++i) {
      sum += x[first + i * stride];
      y[first + i * stride] = sum;
    }
  });
}

template <typename T>
KernelOrError NewCumsumOf(const KernelSpec& spec) {
  const GpuFunction cumsum(Cumsum<T>);
  const Lines lines = LinesOf(spec.inputs[0], spec.op.As<ops::Cumsum>().axis);
  const Teams teams = lines.teams();
  const bool reverse = spec.op.As<ops::Cumsum>().reverse;
  return KernelFrom([=](const Launch& launch) {
    return cumsum.Start(*launch.stream, teams.blocks(), teams, lines, reverse, launch.Input<T>(0),
                        launch.Output<T>(0));
  });
}

KernelOrError NewCumsum(const KernelSpec& spec) {
  return WithWrappingType(spec.inputs[0].dtype,
                          [&](auto in) { return NewCumsumOf<decltype(in)>(spec); });
}

}  // namespace

void AddCumsumKernel(KernelTable& table) {
  table.Add(ops::kCumsum, {{kNumbers}, {kNumbers}}, NewCumsum);
}

}  // namespace troupe::cuda
