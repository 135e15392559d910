#include "runtime/cpu/cpu_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/host_stream.h"
#include "oneapi/dnnl/dnnl.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/host_limits.h"
#include "runtime/cpu/parallel.h"

namespace troupe {
namespace {

class CpuStream final : public HostStream {
 public:
  explicit CpuStream(int threads) : threads_(threads) {}

  absl::Status Bind() override {
    SetTeamSize(threads_);
    return absl::OkStatus();
  }

 private:
  int threads_;
};

class CpuDevice final : public Device {
 public:
  CpuDevice(int threads, bool multiplies_bf16) : threads_(threads) {
    AddArithmeticKernels(kernels_);
    AddAttentionKernels(kernels_, multiplies_bf16);
    AddBatchNormKernels(kernels_);
    AddConversionKernels(kernels_);
    AddConvolutionKernels(kernels_, threads, multiplies_bf16);
    AddCopyKernels(kernels_);
    AddEmbeddingKernels(kernels_);
    AddIndexingKernels(kernels_);
    AddLossKernels(kernels_);
    AddMatmulKernels(kernels_, threads);
    AddNormalizationKernels(kernels_);
    AddPoolingKernels(kernels_);
    AddPositionKernels(kernels_);
    AddReductionKernels(kernels_);
    AddRotaryKernels(kernels_);
    AddRoutedMatmulKernels(kernels_);
    AddScanKernels(kernels_);
    AddSourceKernels(kernels_);
    AddTrainingKernels(kernels_);
  }

  DeviceKind kind() const override { return DeviceKind::kCpu; }
  std::string description() const override {
    return absl::StrCat("CPU, ", threads_, threads_ == 1 ? " thread" : " threads");
  }
  int64_t workspace_bytes() const override { return WorkspaceBytes(kind(), threads_); }
  absl::StatusOr<int64_t> AvailableBytes() const override { return AvailableHostBytes(); }

  // Fresh pages are zero, and land on the NUMA node of the thread that first touches them.
  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    const size_t length = std::max<int64_t>(bytes, 1);
    void* memory =
        mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
      const std::string reason = std::generic_category().message(errno);
      return absl::ResourceExhaustedError(
          absl::StrCat("cannot allocate ", bytes, " bytes of host memory: ", reason));
    }
    madvise(memory, length, MADV_HUGEPAGE);  // Only advice: small pages work too.
    return Buffer(static_cast<std::byte*>(memory),
                  [length](std::byte* start) { munmap(start, length); });
  }
  absl::StatusOr<Buffer> AllocateHost(int64_t bytes) override { return Allocate(bytes); }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(StreamRole role) override {
    return std::make_unique<CpuStream>(role == StreamRole::kCompute ? threads_ : 1);
  }
  KernelOrError NewKernel(const KernelSpec& spec) override { return kernels_.NewKernel(spec); }

 private:
  int threads_;
  KernelTable kernels_{"CPU"};
};

}  // namespace

std::string CpuLibraryVersion() {
  const dnnl_version_t& version = *dnnl_version();
  return absl::StrCat("oneDNN ", version.major, ".", version.minor, ".", version.patch);
}

// Intel's processors have the instruction too, but run it at a lower rate than float32's.
bool HasFastBF16() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

absl::StatusOr<std::unique_ptr<Device>> NewCpuDevice(int threads, bool multiplies_bf16) {
  if (threads < 1) return Refusal("a CPU device needs at least 1 thread, not ", threads);
  return std::make_unique<CpuDevice>(threads, multiplies_bf16);
}

}  // namespace troupe
