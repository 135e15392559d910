#include "tests/support/stand_in_gpu.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "runtime/cpu/cpu_device.h"
#include "runtime/kernels/reals.h"

namespace troupe {
namespace {

// Runs a kernel that takes only F32 on widened copies of its BF16 operands.
KernelOrError NewWidened(Device& cpu, const KernelSpec& spec) {
  KernelSpec wide = spec;
  for (auto* operands : {&wide.inputs, &wide.outputs}) {
    for (Operand& operand : *operands) {
      if (operand.dtype == DType::kBF16) operand.dtype = DType::kF32;
    }
  }
  TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> kernel, cpu.NewKernel(wide));
  std::vector<Operand> operands = spec.inputs;
  operands.insert(operands.end(), spec.outputs.begin(), spec.outputs.end());
  return KernelFrom([operands, kernel = std::move(kernel)](Launch launch) {
    const size_t inputs = launch.inputs.size();
    const std::span<void* const> outputs = launch.outputs;
    std::vector<void*> pointers(launch.inputs.begin(), launch.inputs.end());
    pointers.insert(pointers.end(), outputs.begin(), outputs.end());
    std::vector<std::vector<float>> copies(pointers.size());
    for (size_t index = 0; index < pointers.size(); ++index) {
      if (operands[index].dtype != DType::kBF16) continue;
      const auto* bits = static_cast<const uint16_t*>(pointers[index]);
      copies[index].resize(ElementCount(operands[index].shape));
      std::transform(bits, bits + copies[index].size(), copies[index].begin(), Widen);
      pointers[index] = copies[index].data();
    }
    launch.inputs = std::span(pointers).first(inputs);
    launch.outputs = std::span(pointers).subspan(inputs);
    const absl::Status status = kernel->Run(launch);
    for (size_t index = 0; index < outputs.size(); ++index) {
      std::ranges::transform(copies[inputs + index], static_cast<uint16_t*>(outputs[index]),
                             Narrow);
    }
    return status;
  });
}

// As in a CUDA graph, all that a launch was given is frozen.
struct NotedLaunch {
  Kernel* kernel;
  std::vector<void*> inputs;
  std::vector<void*> outputs;
  Launch launch;
};

class StandInDevice final : public Device {
 public:
  explicit StandInDevice(StandInGpu& counts) : counts_(counts) {}

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  std::string description() const override { return "a stand-in for a GPU"; }
  int64_t workspace_bytes() const override { return WorkspaceBytes(kind(), 1); }
  absl::StatusOr<int64_t> AvailableBytes() const override { return cpu_->AvailableBytes(); }
  absl::StatusOr<Buffer> Allocate(int64_t bytes) override { return cpu_->Allocate(bytes); }
  absl::StatusOr<Buffer> AllocateHost(int64_t bytes) override { return Allocate(bytes); }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(StreamRole role) override {
    return cpu_->NewStream(role);
  }

  KernelOrError NewKernel(const KernelSpec& spec) override {
    TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> kernel, spec.kind.starts_with("attention")
                                                                ? NewWidened(*cpu_, spec)
                                                                : cpu_->NewKernel(spec));
    return KernelFrom([this, kernel = std::move(kernel)](const Launch& launch) {
      if (launch.stream != recorder_.get()) {
        ++counts_.launched;
        return kernel->Run(launch);
      }
      noted_.push_back({kernel.get(),
                        {launch.inputs.begin(), launch.inputs.end()},
                        {launch.outputs.begin(), launch.outputs.end()},
                        launch});
      return absl::OkStatus();
    });
  }

  bool records() const override { return true; }
  KernelOrError Record(absl::FunctionRef<absl::Status(Stream&)> launches) override {
    TROUPE_RETURN_IF_ERROR(launches(*recorder_));
    return KernelFrom([this, noted = std::exchange(noted_, {})](const Launch& replay) {
      for (const NotedLaunch& each : noted) {
        Launch launch = each.launch;
        launch.inputs = each.inputs;
        launch.outputs = each.outputs;
        launch.stream = replay.stream;
        TROUPE_RETURN_IF_ERROR(each.kernel->Run(launch));
        ++counts_.replayed;
      }
      return absl::OkStatus();
    });
  }

 private:
  StandInGpu& counts_;
  const std::unique_ptr<Device> cpu_ = NewCpuDevice(1).value();
  const std::unique_ptr<Stream> recorder_ = cpu_->NewStream(StreamRole::kCompute).value();
  std::vector<NotedLaunch> noted_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> StandInGpu::NewDevice(int /*ordinal*/) {
  return std::make_unique<StandInDevice>(*this);
}

}  // namespace troupe
