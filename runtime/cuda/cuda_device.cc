#include "runtime/cuda/cuda_device.h"

#include <string>
#include <utility>

#include "runtime/cuda/cuda_graph.h"
#include "runtime/cuda/cuda_memory.h"
#include "runtime/cuda/cuda_status.h"
#include "runtime/cuda/cuda_stream.h"
#include "runtime/cuda/cudnn_library.h"
#include "runtime/cuda/families.h"
#include "runtime/kernels/kernel_table.h"

namespace troupe::cuda {
namespace {

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, std::string description, KernelTable kernels)
      : ordinal_(ordinal), description_(std::move(description)), kernels_(std::move(kernels)) {}

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  std::string description() const override { return description_; }
  int64_t workspace_bytes() const override { return kWorkspaceBytes; }

  absl::StatusOr<int64_t> AvailableBytes() const override {
    TROUPE_RETURN_IF_ERROR(SelectGpu(ordinal_));
    size_t available = 0;
    size_t total = 0;
    TROUPE_RETURN_IF_ERROR(CudaStatus(cudaMemGetInfo(&available, &total), "measure free memory"));
    return static_cast<int64_t>(available);
  }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override { return AllocateOnGpu(ordinal_, bytes); }
  absl::StatusOr<Buffer> AllocateHost(int64_t bytes) override {
    return AllocatePinned(ordinal_, bytes);
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(StreamRole role) override {
    return NewCudaStream(ordinal_, role);
  }

  KernelOrError NewKernel(const KernelSpec& spec) override {
    TROUPE_RETURN_IF_ERROR(SelectGpu(ordinal_));
    TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> prepared, kernels_.NewKernel(spec));
    return KernelFrom([ordinal = ordinal_, kernel = std::move(prepared)](const Launch& launch) {
      TROUPE_RETURN_IF_ERROR(SelectGpu(ordinal));
      return kernel->Run(launch);
    });
  }

  bool records() const override { return true; }
  KernelOrError Record(absl::FunctionRef<absl::Status(Stream&)> launches) override {
    return RecordGraph(ordinal_, launches);
  }

 private:
  int ordinal_;
  std::string description_;
  KernelTable kernels_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> NewCudaDevice(int ordinal) {
  TROUPE_RETURN_IF_ERROR(SelectGpu(ordinal));
  cudaDeviceProp properties;
  TROUPE_RETURN_IF_ERROR(
      CudaStatus(cudaGetDeviceProperties(&properties, ordinal), "describe the GPU"));
  KernelTable kernels("CUDA");
  AddArgmaxKernels(kernels);
  AddBatchNormKernels(kernels);
  AddCopyKernels(kernels);
  AddCumsumKernel(kernels);
  AddElementwiseKernels(kernels);
  AddEmbeddingKernels(kernels);
  AddIndexingKernels(kernels);
  AddLossKernels(kernels);
  AddNormalizationKernels(kernels);
  AddPoolingKernels(kernels);
  AddReductionKernels(kernels);
  AddRotaryKernel(kernels);
  AddSoftmaxKernels(kernels);
  AddTrainingKernels(kernels);
  TROUPE_ASSIGN_OR_RETURN(Rehearsal rehearsal, Rehearsal::Create(ordinal));
  const auto cudnn = std::make_shared<CudnnLibrary>(std::move(rehearsal));
  AddAttentionKernels(kernels, cudnn);
  AddConvolutionKernels(kernels, cudnn);
  TROUPE_RETURN_IF_ERROR(AddMatmulKernels(kernels, ordinal));
  return std::make_unique<CudaDevice>(ordinal, absl::StrCat("GPU ", ordinal, ", ", properties.name),
                                      std::move(kernels));
}

}  // namespace troupe::cuda
