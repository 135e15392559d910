#include "job/report/hardware.h"

#include <algorithm>
#include <cmath>

#include "job/report/presets.h"

namespace troupe {

std::string CorrectionKey(std::string_view kind, double operations, double bytes) {
  constexpr double kThin = 8;
  constexpr double kNarrow = 40;
  if (operations == 0 || operations >= kNarrow * bytes) return std::string(kind);
  return absl::StrCat(kind, operations < kThin * bytes ? "/thin" : "/narrow");
}

double Hardware::KernelSeconds(std::string_view kind, double operations, double bytes) const {
  const double seconds = kernel_seconds + operations / flops + bytes / memory_bytes;
  if (corrections.empty()) return seconds;
  auto found = corrections.find(CorrectionKey(kind, operations, bytes));
  if (found == corrections.end()) found = corrections.find(kind);
  if (found == corrections.end()) return seconds;
  const auto& points = found->second;
  const auto above = std::ranges::upper_bound(points, std::pair(seconds, 0.0));
  if (above == points.begin()) return seconds * above->second;
  const auto below = above - 1;
  if (above == points.end()) return seconds * below->second;
  const double share = std::log(seconds / below->first) / std::log(above->first / below->first);
  return seconds * std::lerp(below->second, above->second, share);
}

double Hardware::CollectiveSeconds(double sent_bytes, int64_t members, int64_t on_host) const {
  // A ring that leaves the host can use the network adapters of all its members there.
  const double rate = on_host >= members
                          ? link_bytes
                          : std::min(link_bytes, static_cast<double>(on_host) * network_bytes);
  return collective_seconds + static_cast<double>(std::max<int64_t>(members - 2, 0)) * hop_seconds +
         sent_bytes / rate;
}

Hardware HardwareOf(const proto::Hardware& described, proto::Train::Precision precision) {
  const auto& all = described.arithmetic();
  const auto own = std::ranges::find(all, precision, &proto::Hardware::Arithmetic::precision);
  const proto::Hardware::Arithmetic& arithmetic = own != all.end() ? *own : all[0];
  Hardware hardware = {
      .name = absl::StrCat(described.name(), " in ", proto::Train::Precision_Name(precision)),
      .flops = arithmetic.flops(),
      .memory_bytes = described.memory_bytes_per_second(),
      .kernel_seconds = described.kernel_seconds(),
      .ranks_per_host = described.ranks_per_host(),
      .link_bytes = described.link_bytes_per_second(),
      .network_bytes = described.network_bytes_per_second(),
      .collective_seconds = described.collective_seconds(),
      .hop_seconds = described.hop_seconds(),
      .actor_seconds = described.actor_seconds()};
  for (const proto::Hardware::Correction& correction : arithmetic.correction())
    hardware.corrections[correction.kind()].emplace_back(correction.seconds(), correction.factor());
  for (auto& [kind, points] : hardware.corrections) std::ranges::sort(points);
  return hardware;
}

Hardware HardwareOf(DeviceKind device, proto::Train::Precision precision) {
  return HardwareOf(DefaultHardware(device), precision);
}

Hardware HardwareOf(const proto::Job& job, DeviceKind device) {
  // What is wrong with a job's own is the import's to report.
  const bool has_own = job.has_hardware() && CheckHardware(job.hardware()).ok();
  return HardwareOf(has_own ? job.hardware() : DefaultHardware(device), job.train().precision());
}

absl::Status CheckHardware(const proto::Hardware& described) {
  // The bounds keep every modelled time finite.
  const auto require = [](std::string_view field, double value, double least, double most) {
    if (value >= least && value <= most) return absl::OkStatus();
    return Refusal(field, " must be from ", least, " to ", most, ", not ", value);
  };
  constexpr double kFastest = 1e24;
  if (described.device() != "cpu" && described.device() != "cuda")
    return Refusal(R"(device must be "cpu" or "cuda", not ")", described.device(), "\"");
  if (described.arithmetic().empty()) return Refusal("needs an `arithmetic`, with its flops");
  for (const proto::Hardware::Arithmetic& arithmetic : described.arithmetic()) {
    TROUPE_RETURN_IF_ERROR(require("flops", arithmetic.flops(), 1, kFastest));
    for (const proto::Hardware::Correction& correction : arithmetic.correction()) {
      TROUPE_RETURN_IF_ERROR(require("a correction's seconds", correction.seconds(), 1e-12, 1e6));
      TROUPE_RETURN_IF_ERROR(require("a correction's factor", correction.factor(), 1e-6, 1e6));
    }
  }
  for (const auto& [field, rate] :
       {std::pair("memory_bytes_per_second", described.memory_bytes_per_second()),
        {"link_bytes_per_second", described.link_bytes_per_second()},
        {"network_bytes_per_second", described.network_bytes_per_second()},
        {"ranks_per_host", described.ranks_per_host()}}) {
    TROUPE_RETURN_IF_ERROR(require(field, rate, 1, kFastest));
  }
  for (const auto& [field, seconds] : {std::pair("kernel_seconds", described.kernel_seconds()),
                                       {"actor_seconds", described.actor_seconds()},
                                       {"collective_seconds", described.collective_seconds()},
                                       {"hop_seconds", described.hop_seconds()}}) {
    TROUPE_RETURN_IF_ERROR(require(field, seconds, 0, 60));
  }
  return require("memory_bytes", static_cast<double>(described.memory_bytes()), 0, kFastest);
}

}  // namespace troupe
