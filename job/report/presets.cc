// The rates are those that training sustains, and not the peaks of data sheets. The A100's and the
// H100's are fitted to published runs by bench/published_runs.py. The H200 is that H100 with its
// own memory, and the PCIe host has it at the PCIe card's clocks and links.

#include "job/report/presets.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"

namespace troupe {
namespace {

struct Gpu {
  std::string_view flag;
  std::string_view name;
  int64_t gibibytes = 0;
  double f32_flops = 0;
  double bf16_flops = 0;  // TF32 has half.
  double attention = 1;   // How many times a matmul's time the same FLOPs take there.
  double memory_bytes = 0;
  double link_bytes = 0;
  double network_bytes = 0;
};

constexpr auto kGpus = std::to_array<Gpu>({
    {"a100", "an A100", 80, 17e12, 255e12, 5.5, 1.4e12, 235e9, 22e9},
    {"h100", "an H100", 80, 50e12, 520e12, 2.0, 2.2e12, 370e9, 45e9},
    {"h200", "an H200", 140, 50e12, 520e12, 2.0, 3.5e12, 370e9, 45e9},
    {"pcie", "an H100 on PCIe", 80, 38e12, 400e12, 2.0, 1.5e12, 20e9, 10e9},
});

proto::Hardware Describe(const Gpu& gpu) {
  proto::Hardware hardware;
  hardware.set_name(gpu.name);
  hardware.set_device("cuda");
  hardware.set_memory_bytes(gpu.gibibytes << 30U);
  for (const auto& [precision, flops] : {std::pair(proto::Train::F32, gpu.f32_flops),
                                         {proto::Train::TF32, gpu.bf16_flops / 2},
                                         {proto::Train::BF16, gpu.bf16_flops}}) {
    proto::Hardware::Arithmetic& arithmetic = *hardware.add_arithmetic();
    arithmetic.set_precision(precision);
    arithmetic.set_flops(flops);
    for (const char* kind : {"attention", "attention_backward"}) {
      proto::Hardware::Correction& correction = *arithmetic.add_correction();
      correction.set_kind(kind);
      correction.set_seconds(1);
      // Only in BF16 does attention use tensor cores.
      const double slower = precision == proto::Train::TF32 ? flops / gpu.f32_flops : 1;
      correction.set_factor(gpu.attention * slower);
    }
  }
  hardware.set_memory_bytes_per_second(gpu.memory_bytes);
  hardware.set_kernel_seconds(3e-6);
  hardware.set_ranks_per_host(8);
  hardware.set_link_bytes_per_second(gpu.link_bytes);
  hardware.set_network_bytes_per_second(gpu.network_bytes);
  hardware.set_collective_seconds(15e-6);
  hardware.set_hop_seconds(2e-6);
  return hardware;
}

proto::Hardware CpuCore() {
  proto::Hardware hardware;
  hardware.set_name("one CPU core");
  hardware.set_device("cpu");
  hardware.add_arithmetic()->set_flops(90e9);
  hardware.set_memory_bytes_per_second(30e9);
  hardware.set_kernel_seconds(0.3e-6);
  hardware.set_ranks_per_host(64);
  hardware.set_link_bytes_per_second(5e9);
  hardware.set_network_bytes_per_second(1e9);
  hardware.set_collective_seconds(5e-6);
  return hardware;
}

}  // namespace

std::vector<std::string> PresetNames() {
  std::vector<std::string> names = {"cpu"};
  for (const Gpu& gpu : kGpus) names.emplace_back(gpu.flag);
  return names;
}

std::optional<proto::Hardware> FindPreset(std::string_view name) {
  if (absl::EqualsIgnoreCase(name, "cpu")) return CpuCore();
  for (const Gpu& gpu : kGpus) {
    if (absl::EqualsIgnoreCase(name, gpu.flag)) return Describe(gpu);
  }
  return std::nullopt;
}

proto::Hardware DefaultHardware(DeviceKind device) {
  return device == DeviceKind::kCpu ? CpuCore()
                                    : Describe(*std::ranges::find(kGpus, "h100", &Gpu::flag));
}

}  // namespace troupe
