#include "runtime/cuda/library_versions.h"

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn_graph.h>
#include <nccl.h>

#include <cstddef>

#include "absl/strings/str_cat.h"

namespace troupe::cuda {
namespace {

std::string CudaVersion(cudaError_t (*get)(int*)) {
  int code = 0;
  get(&code);
  return absl::StrCat(code / 1000, ".", code % 1000 / 10);
}

// The three libraries all encode 10,000 x major + 100 x minor + patch.
std::string Dotted(size_t code) {
  return absl::StrCat(code / 10'000, ".", code / 100 % 100, ".", code % 100);
}

}  // namespace

std::string LibraryVersions() {
  int nccl = 0;
  ncclGetVersion(&nccl);
  return absl::StrCat("CUDA ", CudaVersion(cudaRuntimeGetVersion), ", driver ",
                      CudaVersion(cudaDriverGetVersion), ", cuBLASLt ",
                      Dotted(cublasLtGetVersion()), ", cuDNN ", Dotted(cudnnGetVersion()),
                      ", NCCL ", Dotted(nccl));
}

}  // namespace troupe::cuda
