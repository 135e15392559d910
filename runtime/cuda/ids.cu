#include "runtime/cuda/ids.cuh"
#include "runtime/cuda/team.cuh"

namespace troupe::cuda {
namespace {

// For one block.
__global__ void RecordFirstBadId(Ids ids, int64_t count, IdRange valid, IdRange ignored,
                                 int64_t kernel, Fault* fault) {
  int64_t from_end = 0;  // Of the earliest bad id so far.
#pragma unroll 8
  for (int64_t i = ThreadIndex(); i < count; i += kBlockThreads) {
    const int64_t id = ids[i];
    if (!valid.Holds(id) && !ignored.Holds(id)) from_end = std::max(from_end, count - i);
  }
  from_end = CombineThreads<Larger>(from_end, kBlockThreads - 1);
  if (ThreadIndex() == 0 && from_end > 0 && fault->kernel == 0) {
    *fault = {kernel, ids[count - from_end]};
  }
}

}  // namespace

IdCheck::IdCheck(const KernelSpec& spec, size_t input, int64_t limit,
                 std::optional<int64_t> ignored)
    : function_(RecordFirstBadId),
      input_(input),
      dtype_(spec.inputs[input].dtype),
      count_(ElementCount(spec.inputs[input].shape)),
      valid_{0, limit},
      ignored_(IdRange::Of(ignored)),
      kernel_(spec.id) {}

absl::Status IdCheck::Run(const Launch& launch) const {
  return function_.Start(*launch.stream, count_ == 0 ? 0 : 1, {launch.inputs[input_], dtype_},
                         count_, valid_, ignored_, kernel_, launch.fault);
}

}  // namespace troupe::cuda
