#include "tests/support/stand_in_gpu.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "runtime/cpu/cpu_device.h"
#include "runtime/kernels/reals.h"

namespace troupe {
namespace {

// An operand of a kernel whose forms only a GPU has, and the one that the CPU's kernel takes.
struct Plain {
  Operand stored;
  Operand plain;
  bool moved;

  Plain(const Operand& operand, bool channels_last)
      : stored(operand), plain(operand), moved(channels_last && operand.shape.size() == 4) {
    if (stored.dtype == DType::kBF16) plain.dtype = DType::kF32;
    if (!moved) return;
    for (Shape* axes : {&plain.shape, &plain.start, &plain.logical_shape}) {
      std::rotate(axes->begin() + 1, axes->end() - 1, axes->end());
    }
  }

  bool differs() const { return moved || stored.dtype != plain.dtype; }

  // Calls visit(element, index) with each stored element, and its place in the plain operand.
  template <typename Visit>
  void ForEach(void* data, Visit visit) const {
    const int64_t channels = moved ? plain.shape[1] : 1;
    const int64_t pixels = moved ? plain.shape[2] * plain.shape[3] : 1;
    for (int64_t index = 0, count = ElementCount(plain.shape); index < count; ++index) {
      const int64_t place = index / channels;
      visit(Reals{data, stored.dtype == DType::kBF16} + index,
            (place / pixels * channels + index % channels) * pixels + place % pixels);
    }
  }
};

bool HasGpuForms(const KernelSpec& spec) {
  return std::ranges::any_of(
      std::array{"attention", "conv2d", "pool2d", "batch_norm", "channel_sum"},
      [&](const char* part) { return spec.kind.find(part) != std::string::npos; });
}

KernelOrError NewOnPlainCopies(Device& cpu, KernelSpec spec) {
  std::vector<Plain> operands;
  for (auto* list : {&spec.inputs, &spec.outputs}) {
    for (Operand& operand : *list) {
      operand = operands.emplace_back(operand, spec.attributes.Flag("channels_last")).plain;
    }
  }
  spec.attributes.Set("channels_last", 0);
  TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> kernel, cpu.NewKernel(spec));
  return KernelFrom([operands, kernel = std::move(kernel)](Launch launch) {
    const size_t inputs = launch.inputs.size();
    const std::span<void* const> outputs = launch.outputs;
    std::vector<void*> pointers(launch.inputs.begin(), launch.inputs.end());
    pointers.insert(pointers.end(), outputs.begin(), outputs.end());
    std::vector<std::vector<float>> copies(pointers.size());
    for (size_t index = 0; index < pointers.size(); ++index) {
      if (!operands[index].differs()) continue;
      std::vector<float>& copy = copies[index];
      copy.resize(ElementCount(operands[index].plain.shape));
      operands[index].ForEach(pointers[index],
                              [&](Reals element, int64_t place) { copy[place] = element[0]; });
      pointers[index] = copy.data();
    }
    launch.inputs = std::span(pointers).first(inputs);
    launch.outputs = std::span(pointers).subspan(inputs);
    const absl::Status status = kernel->Run(launch);
    for (size_t index = inputs; index < pointers.size(); ++index) {
      if (!operands[index].differs()) continue;
      operands[index].ForEach(outputs[index - inputs], [&](Reals element, int64_t place) {
        element.Set(0, copies[index][place]);
      });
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
    TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> kernel, HasGpuForms(spec)
                                                                ? NewOnPlainCopies(*cpu_, spec)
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
