#include "launcher/job_flags.h"

#include <gflags/gflags.h>

#include <filesystem>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/byte_size.h"
#include "job/plan/plan.h"
#include "job/report/forecast.h"
#include "job/report/memory_advice.h"
#include "job/report/presets.h"
#include "job/search/annotate.h"
#include "job/search/auto_strategy.h"
#include "job/search/strategy.h"
#include "launcher/command.h"

DEFINE_int32(ranks, 1, "N ranks, which run as threads of this process");
DEFINE_string(device, "auto", "auto, cpu or cuda; auto takes CUDA where there is a GPU");
DEFINE_string(layout, "",
              "sizes for data, tensor, pipeline, context, expert and replica, as in "
              "data=2,tensor=-1; or auto. The default is data parallel");
DEFINE_int32(zero, 0,
             "shard 0: nothing, 1: optimiser state, 2: gradients too, 3: variables too; by default "
             "1 for large variables");
DEFINE_int64(micro_batches, 1, "cut each step's batch into N parts");
DEFINE_bool(recompute, false,
            "compute activations again in the backward pass; --norecompute keeps all");
DEFINE_bool(recompute_cheap, false, "compute only norms and activation functions again");
DEFINE_string(schedule, "",
              "of a pipeline: 1f1b, interleaved, zero_bubble or auto; by default the fastest that "
              "needs no more memory than 1f1b");
DEFINE_int32(chunks, 1, "cut the model into N chunks for each pipeline stage; interleaved has 2");
DEFINE_string(hardware, "",
              "what modelled times are for: cpu, a100, h100, h200, pcie, or a file that 'troupe "
              "calibrate' wrote");
DEFINE_string(memory_limit, "", "the most that a rank's plan may hold, as in 80GiB");
DEFINE_int32(
    threads, 0,
    "compute threads of a CPU rank; by default OMP_NUM_THREADS, or its share of the cores");
DEFINE_bool(one_op_per_actor, false,
            "fuse nothing, and give each op its own actor, to see it in a trace");

namespace troupe {
namespace {

absl::StatusOr<int64_t> MemoryLimit() {
  if (FLAGS_memory_limit.empty()) return INT64_MAX;
  const absl::StatusOr<int64_t> bytes = ParseBytes(FLAGS_memory_limit);
  return bytes.ok() ? bytes : Annotate(bytes.status(), "--memory_limit");
}

absl::Status ReadPipelineFlags(Strategy& strategy) {
  constexpr int kMostChunks = 64;
  if (FLAGS_chunks < 1 || FLAGS_chunks > kMostChunks)
    return Refusal("--chunks must be from 1 to ", kMostChunks, ", not ", FLAGS_chunks);
  if (IsGiven("chunks")) strategy.chunks = FLAGS_chunks;
  if (!IsGiven("schedule")) return absl::OkStatus();
  TROUPE_ASSIGN_OR_RETURN(strategy.schedule, ParseSchedule(FLAGS_schedule));
  if (!FLAGS_memory_limit.empty()) {
    TROUPE_ASSIGN_OR_RETURN(strategy.memory_limit, MemoryLimit());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<proto::Hardware>> HardwareFlag() {
  if (FLAGS_hardware.empty()) return std::nullopt;
  if (std::optional<proto::Hardware> preset = FindPreset(FLAGS_hardware)) return preset;
  if (std::error_code ignored; !std::filesystem::exists(FLAGS_hardware, ignored)) {
    return Refusal("--hardware=", FLAGS_hardware, " is neither a file nor one of ",
                   absl::StrJoin(PresetNames(), ", "));
  }
  TROUPE_ASSIGN_OR_RETURN(const JobFile file, ReadJob(FLAGS_hardware, "hardware"));
  TROUPE_RETURN_IF_ERROR(Annotate(CheckHardware(file.job.hardware()), FLAGS_hardware));
  return file.job.hardware();
}

std::vector<std::string> JobFlagsAnd(const std::vector<std::string>& own) {
  std::vector<std::string> flags = {"ranks",           "device",    "layout",          "zero",
                                    "micro_batches",   "recompute", "recompute_cheap", "schedule",
                                    "chunks",          "hardware",  "memory_limit",    "threads",
                                    "one_op_per_actor"};
  flags.insert(flags.end(), own.begin(), own.end());
  return flags;
}

absl::StatusOr<int> RanksFlag() {
  constexpr int kMostRanks = 1 << 20;
  if (FLAGS_ranks >= 1 && FLAGS_ranks <= kMostRanks) return FLAGS_ranks;
  return Refusal("--ranks must be from 1 to ", kMostRanks, ", not ", FLAGS_ranks);
}

absl::StatusOr<std::optional<DeviceKind>> WantedDevice(const JobFile& file) {
  if (FLAGS_device != "auto" && FLAGS_device != "cpu" && FLAGS_device != "cuda") {
    return Refusal("--device must be auto, cpu or cuda, not '", FLAGS_device, "'");
  }
  std::set<std::string> named;
  for (const proto::Placement& placement : file.job.placement()) {
    named.insert(placement.device().empty() ? FLAGS_device : placement.device());
  }
  if (named.empty()) named.insert(FLAGS_device);
  if (named.contains("cpu") && named.contains("cuda")) {
    return Refusal(file.name, ": its placements are on both cpu and cuda (--device is ",
                   FLAGS_device, "), but all ranks of a run must use one kind of device");
  }
  if (named.contains("cpu")) return DeviceKind::kCpu;
  if (named.contains("cuda")) return DeviceKind::kCuda;
  return std::nullopt;
}

absl::StatusOr<Target> TargetOn(DeviceKind device) {
  constexpr int kMostThreads = 1024;
  if (IsGiven("threads") && (FLAGS_threads < 1 || FLAGS_threads > kMostThreads)) {
    return Refusal("--threads must be from 1 to ", kMostThreads, ", not ", FLAGS_threads);
  }
  TROUPE_ASSIGN_OR_RETURN(const int64_t memory_limit, MemoryLimit());
  return Target{.device = device,
                .threads = std::max(1, FLAGS_threads),
                .one_op_per_actor = FLAGS_one_op_per_actor,
                .memory_limit = memory_limit};
}

absl::StatusOr<Strategy> StrategyFromFlags(const JobFile& file, int ranks, DefaultLayout layout,
                                           const Target& target, Strategy strategy,
                                           const SearchObserver& observer, std::string& notice) {
  if (IsGiven("zero")) strategy.zero = FLAGS_zero;
  if (IsGiven("micro_batches")) strategy.micro_batches = FLAGS_micro_batches;
  if (IsGiven("recompute")) strategy.recompute = FLAGS_recompute;
  if (FLAGS_recompute_cheap) {
    if (IsGiven("recompute")) return Refusal("give --recompute or --recompute_cheap, not both");
    strategy.recompute = strategy.only_cheap = true;
  }
  TROUPE_RETURN_IF_ERROR(ReadPipelineFlags(strategy));
  TROUPE_ASSIGN_OR_RETURN(strategy.hardware, HardwareFlag());
  if (strategy.hardware &&
      (strategy.hardware->device() == "cuda") != (target.device == DeviceKind::kCuda)) {
    return Refusal("--hardware=", FLAGS_hardware, " is for --device=", strategy.hardware->device());
  }
  if (FLAGS_zero < 0 || FLAGS_zero > 3)
    return Refusal("--zero must be 0, 1, 2 or 3, not ", FLAGS_zero);
  if (FLAGS_micro_batches < 1)
    return Refusal("--micro_batches must be 1 or more, not ", FLAGS_micro_batches);

  if (FLAGS_layout == "auto") {
    const int64_t capacity = strategy.hardware ? strategy.hardware->memory_bytes() : 0;
    const int64_t limit =
        FLAGS_memory_limit.empty() && capacity > 0 ? capacity : target.memory_limit;
    TROUPE_ASSIGN_OR_RETURN(ChosenStrategy chosen,
                            SearchStrategies(file, strategy, ranks, limit, target, observer));
    notice = std::move(chosen.explanation);
    return chosen.strategy;
  }
  if (FLAGS_layout.empty()) {
    if (strategy.chunks > 1) notice = "--chunks has no effect without a pipeline in --layout";
    if (file.job.placement().empty() && !HasAnySbp(file.job)) {
      strategy.mesh =
          layout == DefaultLayout::kDataParallel ? Mesh{.data = ranks} : Mesh{.tensor = ranks};
    }
    return strategy;
  }
  TROUPE_ASSIGN_OR_RETURN(const Mesh mesh, ParseMesh(FLAGS_layout, ranks));
  if (AcceptsMesh(file.job, mesh)) {
    strategy.mesh = mesh;
  } else {
    notice = "--layout has no effect, because the job's own placements or sbp fix its mesh";
  }
  return strategy;
}

SearchObserver ObserverOf(const Process& process) {
  return {[&](const std::string& line) { process.Notify(line); },
          [&] { return process.stop != nullptr && *process.stop; }};
}

absl::StatusOr<JobFile> LayOut(JobFile file, int ranks, DefaultLayout layout, const Target& target,
                               const Process& process) {
  std::string notice;
  TROUPE_ASSIGN_OR_RETURN(
      const Strategy strategy,
      StrategyFromFlags(file, ranks, layout, target, {}, ObserverOf(process), notice));
  process.Notify(notice);
  const Hardware hardware = HardwareOf(file.job, target.device);
  return WithStrategy(std::move(file), strategy, hardware);
}

absl::Status CheckMemoryLimit(const proto::Plan& plan) {
  TROUPE_ASSIGN_OR_RETURN(const int64_t limit, MemoryLimit());
  if (PeakBytes(plan) <= limit) return absl::OkStatus();
  return Refusal("rank ", plan.rank(), " needs ", FormatBytes(PeakBytes(plan)), ", which is ",
                 FormatBytes(PeakBytes(plan) - limit), " over --memory_limit=", FLAGS_memory_limit,
                 ". ", MemoryAdvice(plan.memory()));
}

}  // namespace troupe
