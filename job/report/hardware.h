// The round figures behind every modelled time. They rank layouts; they do not predict a run.
#pragma once

#include <algorithm>
#include <string_view>

#include "job/job.pb.h"
#include "job/kinds/device_kind.h"

namespace troupe {

struct Hardware {
  std::string_view name;
  double flops = 0;  // Per second, as are the bytes below.
  double memory_bytes = 0;
  double kernel_seconds = 0;
  int ranks_per_host = 0;
  double link_bytes = 0;     // Between ranks of one host.
  double network_bytes = 0;  // Between hosts.
  double collective_seconds = 0;

  double KernelSeconds(double operations, double bytes) const {
    return kernel_seconds + std::max(operations / flops, bytes / memory_bytes);
  }
};

constexpr Hardware HardwareOf(DeviceKind device,
                              proto::Train::Precision precision = proto::Train::F32) {
  if (device == DeviceKind::kCpu) return {"one CPU core", 80e9, 20e9, 0.3e-6, 64, 5e9, 1e9, 5e-6};
  const auto gpu = [](std::string_view name, double flops) {
    return Hardware{name, flops, 3e12, 3e-6, 8, 300e9, 40e9, 15e-6};
  };
  if (precision == proto::Train::BF16) return gpu("an H100 in BF16", 700e12);
  if (precision == proto::Train::TF32) return gpu("an H100 in TF32", 350e12);
  return gpu("an H100 in float32", 50e12);
}

}  // namespace troupe
