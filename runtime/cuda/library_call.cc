#include "runtime/cuda/library_call.h"

#include <algorithm>

#include "runtime/cuda/cuda_memory.h"
#include "runtime/cuda/cuda_stream.h"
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

absl::Status Rehearsal::Load(absl::FunctionRef<absl::Status(cudaStream_t)> call) const {
  // A stream of its own, because a capture that fails may leave it unusable.
  TROUPE_ASSIGN_OR_RETURN(const auto owner, NewCudaStream(ordinal_, Device::StreamRole::kCompute));
  cudaStream_t stream = NativeStream(*owner);
  if (cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) != cudaSuccess) {
    return absl::OkStatus();
  }
  call(stream).IgnoreError();
  cudaGraph_t graph = nullptr;
  if (cudaStreamEndCapture(stream, &graph) != cudaSuccess) return absl::OkStatus();
  cudaGraphExec_t loaded = nullptr;
  if (cudaGraphInstantiate(&loaded, graph, 0) == cudaSuccess) cudaGraphExecDestroy(loaded);
  cudaGraphDestroy(graph);
  return absl::OkStatus();
}

}  // namespace troupe::cuda
