#include <algorithm>

#include "runtime/cuda/addend.h"
#include "runtime/cuda/grid.cuh"

namespace troupe::cuda {
namespace {

__global__ void ClearAtFirstMicroBatch(const StepCounters* counters, int64_t count, float* total) {
  if (counters->micro_batch == 0) ForEachElement(count, [&](int64_t i) { total[i] = 0; });
}

}  // namespace

Addend::Addend(ops::OptionalInput input, bool accumulates, const Operand& result)
    : input_(input),
      accumulates_(accumulates),
      bytes_(ElementCount(result.shape) * SizeOf(result.dtype)),
      clear_(ClearAtFirstMicroBatch) {}

absl::Status Addend::Load(const Launch& launch) const {
  constexpr int64_t kMostBlocks = 1024;  // Most of its launches have nothing to do.
  // A copy does nothing when the two are one.
  if (input_) return launch.stream->Copy(launch.outputs[0], launch.inputs[input_.index], bytes_);
  const int64_t count = accumulates_ ? bytes_ / SizeOf(DType::kF32) : 0;
  return clear_.Start(*launch.stream, std::min(BlocksForElements(count), kMostBlocks),
                      launch.counters, count, launch.Output<float>(0));
}

}  // namespace troupe::cuda
