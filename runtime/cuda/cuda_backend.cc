#include "runtime/cuda/cuda_backend.h"

#include <dlfcn.h>

#include "runtime/cuda/plugin.h"

namespace troupe {
namespace {

// Asks the driver itself, which spares a machine with no GPU from loading cuBLASLt and NCCL.
absl::Status FindGpu() {
  // Values of CUresult, whose header need not be installed.
  constexpr int kSuccess = 0;
  constexpr int kStubLibrary = 34;
  constexpr int kNoDevice = 100;

  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  void* initialize = driver == nullptr ? nullptr : dlsym(driver, "cuInit");
  if (initialize == nullptr) {
    return absl::NotFoundError(absl::StrCat("no NVIDIA driver: ", dlerror()));
  }
  switch (const int result = reinterpret_cast<int (*)(unsigned)>(initialize)(0)) {
    case kSuccess:
      return absl::OkStatus();
    case kStubLibrary:
      return absl::NotFoundError("no NVIDIA driver: libcuda.so.1 is the toolkit's stub");
    case kNoDevice:
      return absl::NotFoundError("the NVIDIA driver sees no GPU");
    default:
      return absl::FailedPreconditionError(
          absl::StrCat("the NVIDIA driver does not start: cuInit gave error ", result));
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<CudaBackend>> LoadCudaBackend() {
  // A plug-in that the user has chosen is loaded in any case, and looks for GPUs itself.
  if (ChosenCudaPlugin() == nullptr) TROUPE_RETURN_IF_ERROR(FindGpu());
  TROUPE_ASSIGN_OR_RETURN(const auto new_backend, OpenCudaPlugin());
  absl::StatusOr<std::unique_ptr<CudaBackend>> backend;
  new_backend(&backend);
  return backend;
}

}  // namespace troupe
