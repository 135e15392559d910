// The cost model behind every modelled time: of layouts, cuts, schedules and forecasts.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status.h"
#include "job/job.pb.h"
#include "job/kinds/device_kind.h"

namespace troupe {

// proto::Hardware in one precision.
struct Hardware {
  std::string name;
  double flops = 0;  // Per second, as are the bytes below.
  double memory_bytes = 0;
  double kernel_seconds = 0;
  int ranks_per_host = 0;
  double link_bytes = 0;     // Between ranks of one host.
  double network_bytes = 0;  // Between hosts.
  double collective_seconds = 0;
  double hop_seconds = 0;
  double actor_seconds = 0;
  // By kind of kernel: modelled seconds, ascending, each with the factor that corrects them.
  std::map<std::string, std::vector<std::pair<double, double>>, std::less<>> corrections;

  double KernelSeconds(std::string_view kind, double operations, double bytes) const;
  // For a ring of `members` ranks, `on_host` of them on one host, in which each sends these bytes.
  double CollectiveSeconds(double sent_bytes, int64_t members, int64_t on_host) const;
};

// What a kernel's corrections are filed under. A product with little arithmetic for its bytes, such
// as a convolution of one channel, is bound by other things than its kind is, and has its own.
std::string CorrectionKey(std::string_view kind, double operations, double bytes);

Hardware HardwareOf(const proto::Hardware& described, proto::Train::Precision precision);
// Of a CPU core, or an H100.
Hardware HardwareOf(DeviceKind device, proto::Train::Precision precision = proto::Train::F32);
// The job's own, if it has one.
Hardware HardwareOf(const proto::Job& job, DeviceKind device);

absl::Status CheckHardware(const proto::Hardware& described);

}  // namespace troupe
