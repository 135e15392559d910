#include <memory>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "comm/nccl/nccl_environment.h"
#include "comm/nccl/nccl_transport.h"
#include "runtime/cuda/cuda_device.h"
#include "runtime/cuda/cuda_memory.h"
#include "runtime/cuda/cuda_status.h"
#include "runtime/cuda/cuda_stream.h"
#include "runtime/cuda/library_versions.h"
#include "runtime/cuda/plugin.h"

namespace troupe::cuda {
namespace {

class PluginBackend final : public CudaBackend {
 public:
  explicit PluginBackend(int device_count) : device_count_(device_count) {}

  int device_count() const override { return device_count_; }

  absl::StatusOr<std::string> DeviceIdentity(int ordinal) const override {
    cudaDeviceProp properties;
    TROUPE_RETURN_IF_ERROR(
        CudaStatus(cudaGetDeviceProperties(&properties, ordinal), "describe the GPU"));
    return absl::BytesToHexString({properties.uuid.bytes, sizeof(properties.uuid.bytes)});
  }

  absl::StatusOr<std::unique_ptr<Device>> NewDevice(int ordinal) override {
    return NewCudaDevice(ordinal, LibraryVersions());
  }

  absl::StatusOr<std::unique_ptr<Transport>> NewNcclTransport(Transport& host, int ordinal,
                                                              bool shares_gpu) override {
    TROUPE_RETURN_IF_ERROR(LetNcclShareGpus(host, shares_gpu));
    TROUPE_ASSIGN_OR_RETURN(auto stream, NewCudaStream(ordinal, Device::StreamRole::kTransfer));
    TROUPE_ASSIGN_OR_RETURN(Buffer scratch, AllocateOnGpu(ordinal, NcclScratchBytes(host.size())));
    return troupe::NewNcclTransport(host, communicators_, std::move(stream), std::move(scratch));
  }

 private:
  int device_count_;
  std::shared_ptr<CommunicatorSet> communicators_ = std::make_shared<CommunicatorSet>();
};

}  // namespace
}  // namespace troupe::cuda

namespace troupe {

void TroupeNewCudaBackend(absl::StatusOr<std::unique_ptr<CudaBackend>>* result) {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error != cudaSuccess) {
    // Most often the driver is older than the toolkit.
    *result = absl::FailedPreconditionError(cuda::CudaStatus(error, "start").message());
    return;
  }
  ConfigureNccl();
  *result = std::make_unique<cuda::PluginBackend>(count);
}

}  // namespace troupe
