#include "runtime/cuda/cudnn_library.h"

#include <utility>

#include "runtime/cuda/cudnn_descriptor.h"

namespace troupe::cuda {

absl::Status CudnnLibrary::Start() {
  if (handle != nullptr) return absl::OkStatus();
  cudnnHandle_t created = nullptr;
  TROUPE_RETURN_IF_ERROR(CudnnStatus(cudnnCreate(&created), "start"));
  handle = CudnnHandle(created, cudnnDestroy);
  return absl::OkStatus();
}

void AddCudnnKernels(KernelTable& table, std::shared_ptr<LibraryContext> context) {
  const auto library = std::make_shared<CudnnLibrary>();
  library->context = std::move(context);
  AddAttentionKernels(table, library);
  AddConvolutionKernels(table, library);
}

}  // namespace troupe::cuda
