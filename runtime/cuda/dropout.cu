#include "runtime/cuda/dropout.cuh"
#include "runtime/cuda/families.h"
#include "runtime/cuda/grid.cuh"

namespace troupe::cuda {
namespace {

// Cuts each run of consecutive logical indices into pieces that can share a draw.
struct Pieces {
  int64_t run_length;
  int64_t per_run;
  int64_t count;
};

__global__ void Dropout(DropoutMask mask, Pieces pieces, int64_t step, int64_t micro_batch,
                        const float* __restrict__ x, float* __restrict__ y) {
  ForEachElement(pieces.count, [&](int64_t piece) {
    const int64_t position = piece % pieces.per_run * kWordsPerDraw;
    const int64_t first = piece / pieces.per_run * pieces.run_length + position;
    const unsigned kept = KeptBits(mask, mask.LogicalIndex(first, micro_batch), step);
#pragma unroll
    for (int i = 0; i < kWordsPerDraw; ++i) {
      if (position + i < pieces.run_length) {
        y[first + i] = (kept >> i & 1) != 0 ? x[first + i] * mask.kept_scale : 0;
      }
    }
  });
}

KernelOrError NewDropout(const KernelSpec& spec) {
  const GpuFunction dropout(Dropout);
  const DropoutMask mask =
      PlanDropoutMask(spec.inputs[0], spec.attributes.Real("rate"), spec.attributes);
  const bool has_runs = mask.loop.count > 0 && mask.loop.inner_stride(0) == 1;
  const int64_t run_length = has_runs ? mask.loop.inner_size() : 1;
  const int64_t per_run = DivideRoundingUp(run_length, kWordsPerDraw);
  const Pieces pieces = {run_length, per_run, mask.loop.count / run_length * per_run};
  return KernelFrom([=](const Launch& launch) {
    return dropout.Start(*launch.stream, BlocksForElements(pieces.count), mask, pieces, launch.step,
                         launch.micro_batch, launch.Input<float>(0), launch.Output<float>(0));
  });
}

}  // namespace

void AddDropoutKernel(KernelTable& table) { table.Add("dropout", NewDropout); }

}  // namespace troupe::cuda
