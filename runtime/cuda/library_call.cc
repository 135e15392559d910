#include "runtime/cuda/library_call.h"

#include <algorithm>

#include "runtime/cuda/cuda_graph.h"
#include "runtime/cuda/cuda_memory.h"
#include "runtime/cuda/launch.h"

namespace troupe::cuda {

bool AreVectorAligned(std::initializer_list<const void*> operands) {
  return std::ranges::all_of(operands,
                             [](const void* data) { return IsAligned(data, kVectorAlignment); });
}

std::unique_ptr<Kernel> NewZeros(const Operand& output) {
  const int64_t bytes = ElementCount(output.shape) * SizeOf(output.dtype);
  return KernelFrom([=](const Launch& launch) {
    return FillWithZeros(*launch.stream, launch.outputs[0], bytes);
  });
}

absl::StatusOr<Rehearsal> Rehearsal::Create(int ordinal) {
  Rehearsal rehearsal;
  rehearsal.ordinal_ = ordinal;
  TROUPE_ASSIGN_OR_RETURN(rehearsal.placeholder_, AllocateOnGpu(ordinal, kBufferAlignment));
  return rehearsal;
}

void Rehearsal::Load(absl::FunctionRef<absl::Status(cudaStream_t)> call) const {
  RecordGraph(ordinal_, [&](Stream& stream) { return call(NativeStream(stream)); }).IgnoreError();
}

}  // namespace troupe::cuda
