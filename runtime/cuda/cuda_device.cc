#include "runtime/cuda/cuda_device.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "job/kinds/products.h"
#include "job/kinds/sources.h"
#include "runtime/cuda/counters.h"
#include "runtime/cuda/cuda_graph.h"
#include "runtime/cuda/cuda_memory.h"
#include "runtime/cuda/cuda_status.h"
#include "runtime/cuda/cuda_stream.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/library_call.h"
#include "runtime/kernels/kernel_table.h"

namespace troupe::cuda {
namespace {

class CudaDevice final : public Device {
 public:
  CudaDevice(std::shared_ptr<LibraryContext> context, std::string description, int64_t total_bytes,
             KernelTable kernels)
      : ordinal_(context->ordinal()),
        context_(std::move(context)),
        description_(std::move(description)),
        total_bytes_(total_bytes),
        kernels_(std::move(kernels)) {}

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  std::string description() const override { return description_; }
  int64_t workspace_bytes() const override { return kWorkspaceBytes; }

  int64_t capacity_bytes() const override {
    // For CUDA's context, the libraries' code and NCCL's buffers.
    constexpr int64_t kReserve = int64_t{3} << 30;
    return total_bytes_ - std::min(kReserve, total_bytes_ / 4);
  }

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

  absl::Status WriteCounters(const StepCounters& values, StepCounters* to,
                             Stream& stream) override {
    TROUPE_RETURN_IF_ERROR(SelectGpu(ordinal_));
    return counter_writer_.Write(values, to, stream);
  }

  std::vector<std::string> TakeFallbacks() override { return context_->fallbacks().Take(); }

  bool records() const override { return true; }
  KernelOrError Record(absl::FunctionRef<absl::Status(Stream&)> launches) override {
    return RecordGraph(ordinal_, launches);
  }

 private:
  int ordinal_;
  std::shared_ptr<LibraryContext> context_;
  std::string description_;
  int64_t total_bytes_;
  KernelTable kernels_;
  CounterWriter counter_writer_;
};

// The elements stay on the GPU, so that a CUDA graph copies nothing from the host.
KernelOrError NewLiteral(int ordinal, const KernelSpec& spec) {
  const auto& literal = spec.op.As<ops::Literal>();
  const int64_t bytes = literal.type.bytes();
  if (bytes == 0) return NewZeros(spec.outputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> elements,
                          UploadToGpu(ordinal, std::as_bytes(std::span(literal.words))));
  return KernelFrom([=](const Launch& launch) {
    return launch.stream->Copy(launch.outputs[0], elements.get(), bytes);
  });
}

void AddRoutedMatmulKernels(KernelTable& table, const std::shared_ptr<LibraryContext>& context) {
  const auto factory = [=](const KernelSpec& spec) -> KernelOrError {
    if (spec.inputs[0].dtype == DType::kBF16) {
      TROUPE_RETURN_IF_ERROR(context->fallbacks().Note(
          "the experts' BF16 products run without tensor cores, because cuBLASLt has no grouped "
          "product whose sizes stay on the GPU"));
    }
    return NewRoutedMatmul(spec);
  };
  for (const auto kind : {ops::kRoutedMatmul, ops::kRoutedMatmulBackwardWeight})
    table.Add(kind, {{kF32OrBF16, kF32OrBF16, kIntegers}, {kF32OrBF16}}, factory);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> NewCudaDevice(int ordinal, std::string_view libraries) {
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
  AddPositionKernels(kernels);
  AddReductionKernels(kernels);
  AddRotaryKernel(kernels);
  AddSoftmaxKernels(kernels);
  AddTrainingKernels(kernels);
  AddUniformKernel(kernels);
  kernels.Add(ops::kLiteral, {.outputs = {kAnyDType}}, std::bind_front(NewLiteral, ordinal));
  TROUPE_ASSIGN_OR_RETURN(const std::shared_ptr<LibraryContext> context,
                          LibraryContext::Create(ordinal, properties.multiProcessorCount));
  AddCudnnKernels(kernels, context);
  AddRoutedMatmulKernels(kernels, context);
  TROUPE_RETURN_IF_ERROR(AddMatmulKernels(kernels, context));
  return std::make_unique<CudaDevice>(
      context, absl::StrCat("GPU ", ordinal, ", ", properties.name, "; ", libraries),
      properties.totalGlobalMem, std::move(kernels));
}

}  // namespace troupe::cuda
