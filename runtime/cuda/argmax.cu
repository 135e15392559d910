// Sampling is the argmax of noisy logits, so both kinds share one search.

#include <cmath>

#include "job/kinds/reductions.h"
#include "runtime/cuda/element_types.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/lines.cuh"
#include "runtime/kernels/sampler.h"

namespace troupe::cuda {
namespace {

// One member's best so far. Positions are offered in rising order.
template <typename T>
class Search {
 public:
  __device__ void Offer(int64_t position, T value) {
    if (position_ < 0 || value > best_ || (value != value && best_ == best_)) {
      position_ = position;
      best_ = value;
    }
  }

  // The position of the team's first largest value, where NaN wins, or 0 if there was none.
  __device__ int64_t Finish(const Team& team) const {
    const T largest = CombineThreads<Larger>(best_, team.mask);
    const bool wins = position_ >= 0 && (best_ == largest || best_ != best_);
    constexpr int64_t kNone = Larger::kIdentity<int64_t>;
    const int64_t negated = CombineThreads<Larger>(wins ? -position_ : kNone, team.mask);
    return negated == kNone ? 0 : -negated;
  }

 private:
  int64_t position_ = -1;
  T best_ = Larger::kIdentity<T>;
};

template <typename T>
__global__ void Argmax(Teams teams, Lines lines, const T* __restrict__ x, int64_t* __restrict__ y) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t first = lines.At(team.task, 0);
    Search<T> search;
    team.ForEach(lines.size, [&](int64_t i) { search.Offer(i, x[first + i * lines.inner]); });
    const int64_t position = search.Finish(team);
    if (team.leads()) y[team.task] = position;
  });
}

// An integer that sorts as the float does, with NaN last and the two zeros equal.
__device__ uint32_t SortKey(float value) {
  constexpr uint32_t kSign = 1U << 31;
  if (value != value) return UINT32_MAX;
  const uint32_t bits = __float_as_uint(value);
  return value < 0 ? ~bits : bits | kSign;
}

// The SortKey of the `k`th largest of a row. Settling it bit by bit needs no sort and no memory.
__device__ uint32_t KthLargestKey(const Team& team, const float* row, int64_t length, int64_t k) {
  uint32_t key = 0;
#pragma unroll 1
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    int64_t reaching = 0;
    team.ForEach(length, [&](int64_t i) { reaching += SortKey(row[i]) >= (key | bit) ? 1 : 0; });
    if (team.Sum(reaching) >= k) key |= bit;
  }
  return key;
}

__global__ void Sample(Teams teams, Sampler sampler, const StepCounters* counters,
                       const float* __restrict__ logits, int64_t* __restrict__ y) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t start = team.task * sampler.classes;
    const float* row = logits + start;
    const uint32_t lowest =
        sampler.top_k == 0 ? 0 : KthLargestKey(team, row, sampler.classes, sampler.top_k);
    const int64_t first =
        sampler.classes == 0 ? 0 : sampler.draws.LogicalIndex(start, counters->micro_batch);
    Search<float> search;
    team.ForEach(sampler.classes, [&](int64_t i) {
      if (SortKey(row[i]) >= lowest)
        search.Offer(i, sampler.Score(row[i], first + i, counters->step));
    });
    const int64_t position = search.Finish(team);
    if (team.leads()) y[team.task] = position;
  });
}

template <typename T>
KernelOrError NewArgmaxOf(const KernelSpec& spec) {
  const GpuFunction argmax(Argmax<T>);
  const Lines lines = LinesOf(spec.inputs[0], spec.op.As<ops::Axis>().axis);
  const Teams teams = lines.teams();
  return KernelFrom([=](const Launch& launch) {
    return argmax.Start(*launch.stream, teams.blocks(), teams, lines, launch.Input<T>(0),
                        launch.Output<int64_t>(0));
  });
}

KernelOrError NewArgmax(const KernelSpec& spec) {
  return WithNumberType(spec.inputs[0].dtype,
                        [&](auto in) { return NewArgmaxOf<decltype(in)>(spec); });
}

KernelOrError NewSample(const KernelSpec& spec) {
  const GpuFunction sample(Sample);
  const Sampler sampler = PlanSampler(spec);
  const Teams teams = Teams::ForRows(sampler.rows, sampler.classes);
  return KernelFrom([=](const Launch& launch) {
    return sample.Start(*launch.stream, teams.blocks(), teams, sampler, launch.counters,
                        launch.Input<float>(0), launch.Output<int64_t>(0));
  });
}

}  // namespace

void AddArgmaxKernels(KernelTable& table) {
  table.Add(ops::kArgmax, {{kNumbers}, {Only(DType::kI64)}}, NewArgmax);
  table.Add(ops::kSample, {{kFloats}, {Only(DType::kI64)}}, NewSample);
}

}  // namespace troupe::cuda
