#include "runtime/calibrate/calibrate.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "comm/host_collectives.h"
#include "comm/host_name.h"
#include "google/protobuf/text_format.h"
#include "inspect/trace_file.h"
#include "job/report/presets.h"
#include "runtime/calibrate/fit.h"
#include "runtime/calibrate/probes.h"
#include "runtime/data/atomic_file.h"
#include "runtime/drivers/run.h"

namespace troupe {
namespace {

constexpr int64_t kSteps = 16;
constexpr const char* kTracedSteps = "4:";
// Probes grow until a step takes this long, which a CPU reaches early and a GPU late.
constexpr double kLongestStep = 0.06;
constexpr auto kLinkBytes =
    std::to_array<int64_t>({256, 1 << 16, 1 << 18, 1 << 20, 1 << 22, 1 << 24});

class Calibration {
 public:
  Calibration(const std::filesystem::path& path, proto::RunOptions options, const Process& process,
              Transport& host)
      : path_(path), options_(std::move(options)), process_(process), host_(host), quiet_(process) {
    quiet_.progress = quiet_.notices = nullptr;
    quiet_.dataset = nullptr;
    options_.set_steps(kSteps);
    options_.set_trace_steps(kTracedSteps);
    options_.set_trace_ops(true);
  }

  absl::Status Run() {
    absl::StatusOr<std::unique_ptr<AtomicFile>> file = nullptr;
    if (leads()) file = AtomicFile::Create(path_);
    TROUPE_RETURN_IF_ERROR(AgreeOn(host_, file.status()));
    // All ranks must have the same options, and only rank 0 writes the trace.
    std::error_code ignored;
    const std::filesystem::path own = std::filesystem::temp_directory_path(ignored) /
                                      absl::StrCat("troupe-calibrate-", getpid(), ".json");
    TROUPE_ASSIGN_OR_RETURN(const auto traces, AllGatherStrings(host_, own.string()));
    options_.set_trace(traces[0]);
    const absl::Cleanup remove_trace = [&] {
      if (leads()) std::filesystem::remove(own, ignored);
    };

    const bool on_gpu = process_.cuda != nullptr;
    hardware_ = DefaultHardware(on_gpu ? DeviceKind::kCuda : DeviceKind::kCpu);
    hardware_.clear_arithmetic();
    hardware_.clear_memory_bytes();
    hardware_.clear_hop_seconds();
    TROUPE_RETURN_IF_ERROR(MeasureKernels(proto::Train::F32));
    TROUPE_RETURN_IF_ERROR(MeasureKernels(proto::Train::BF16));
    if (on_gpu) TROUPE_RETURN_IF_ERROR(MeasureKernels(proto::Train::TF32));
    TROUPE_RETURN_IF_ERROR(MeasureLinks());
    return AgreeOn(host_, leads() ? Write(**file) : absl::OkStatus());
  }

 private:
  bool leads() const { return host_.rank() == 0; }
  void Notify(const std::string& line) const {
    if (leads()) process_.Notify(line);
  }

  // Only rank 0 gets times.
  absl::StatusOr<ProbeTimes> Time(const std::string& text) {
    TROUPE_ASSIGN_OR_RETURN(const JobFile job, ParseJob(text, "calibration"));
    TROUPE_RETURN_IF_ERROR(RunRank(job, options_, quiet_, host_));
    const absl::StatusOr<inspect::Timeline> trace =
        leads() ? inspect::ReadTrace(options_.trace()) : inspect::Timeline();
    TROUPE_RETURN_IF_ERROR(AgreeOn(host_, trace.status()));
    if (!leads()) return ProbeTimes();
    hardware_.set_name(absl::StrCat("as calibrated (", trace->front().device, ")"));
    return TimesOf(*trace);
  }

  absl::Status MeasureKernels(proto::Train::Precision precision) {
    Notify(absl::StrCat("timing kernels in ", proto::Train::Precision_Name(precision)));
    std::vector<ProbeTimes> probes;
    for (int scale = 0; scale < kProbeScales; ++scale) {
      double longest = 0;
      for (const std::string& text : ModelProbes(scale, host_.size(), precision)) {
        TROUPE_ASSIGN_OR_RETURN(probes.emplace_back(), Time(text));
        longest = std::max(longest, probes.back().step_seconds);
      }
      TROUPE_ASSIGN_OR_RETURN(const auto verdicts,
                              AllGatherStrings(host_, longest > kLongestStep ? "enough" : ""));
      if (!verdicts[0].empty()) break;
    }
    if (!leads()) return absl::OkStatus();
    if (hardware_.arithmetic().empty()) FitMemory(probes, hardware_);
    FitArithmetic(probes, precision, hardware_);
    return absl::OkStatus();
  }

  absl::Status MeasureLinks() {
    TROUPE_ASSIGN_OR_RETURN(const auto hosts, AllGatherStrings(host_, HostName()));
    std::vector<int> neighbours;
    std::vector<int> leaders;  // The first rank of each host.
    std::set<std::string> seen;
    for (int rank = 0; rank < host_.size(); ++rank) {
      if (hosts[rank] == hosts[0]) neighbours.push_back(rank);
      if (seen.insert(hosts[rank]).second) leaders.push_back(rank);
    }
    hardware_.set_ranks_per_host(static_cast<int>(neighbours.size()));
    for (const std::vector<int>* ranks : {&leaders, &neighbours}) {
      const bool within = ranks == &neighbours;
      const std::string links = within ? "links within a host" : "the network";
      if (ranks->size() == 1) {
        Notify(absl::StrCat("these ranks cannot measure ", links, ", so the file has a guess"));
        continue;
      }
      Notify("timing " + links);
      TROUPE_ASSIGN_OR_RETURN(const ProbeTimes probe, Time(LinkProbe(*ranks, kLinkBytes)));
      if (!leads()) continue;
      const Link link = FitLink(probe, std::ssize(*ranks));
      hardware_.set_collective_seconds(link.seconds);
      if (within) {
        hardware_.set_link_bytes_per_second(link.bytes_per_second);
      } else {
        hardware_.set_network_bytes_per_second(link.bytes_per_second);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Write(AtomicFile& file) const {
    std::string text;
    google::protobuf::TextFormat::PrintToString(hardware_, &text);
    TROUPE_RETURN_IF_ERROR(file.Append(
        "# proto-file: job/job.proto\n# proto-message: troupe.proto.Hardware\n" + text));
    return file.Commit();
  }

  const std::filesystem::path& path_;
  proto::RunOptions options_;
  const Process& process_;
  Transport& host_;
  Process quiet_;  // For the probes, whose progress and notices would only distract.
  proto::Hardware hardware_;
};

}  // namespace

absl::Status Calibrate(const std::filesystem::path& path, const proto::RunOptions& options,
                       const Process& process, Transport& host) {
  return Calibration(path, options, process, host).Run();
}

}  // namespace troupe
