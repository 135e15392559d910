#include "runtime/cuda/cuda_graph.h"

#include <memory>

#include "runtime/cuda/cuda_status.h"
#include "runtime/cuda/cuda_stream.h"
#include "runtime/cuda/launch.h"

namespace troupe::cuda {

KernelOrError RecordGraph(int ordinal, absl::FunctionRef<absl::Status(Stream&)> launches) {
  // A stream of its own, because a capture that fails may leave it unusable.
  TROUPE_ASSIGN_OR_RETURN(const auto stream, NewCudaStream(ordinal, Device::StreamRole::kCompute));
  // Relaxed, because other ranks of this process go on allocating meanwhile.
  TROUPE_RETURN_IF_ERROR(
      CudaStatus(cudaStreamBeginCapture(NativeStream(*stream), cudaStreamCaptureModeRelaxed),
                 "record a graph"));
  absl::Status status = launches(*stream);
  cudaGraph_t recorded = nullptr;
  status.Update(
      CudaStatus(cudaStreamEndCapture(NativeStream(*stream), &recorded), "record a graph"));
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph(recorded, cudaGraphDestroy);
  TROUPE_RETURN_IF_ERROR(status);
  cudaGraphExec_t loaded = nullptr;
  TROUPE_RETURN_IF_ERROR(CudaStatus(cudaGraphInstantiate(&loaded, graph.get(), 0), "load a graph"));
  const std::shared_ptr<CUgraphExec_st> replay(loaded, cudaGraphExecDestroy);
  return KernelFrom([ordinal, replay](const Launch& launch) {
    TROUPE_RETURN_IF_ERROR(SelectGpu(ordinal));
    return CudaStatus(cudaGraphLaunch(replay.get(), NativeStream(*launch.stream)),
                      "launch a graph");
  });
}

}  // namespace troupe::cuda
