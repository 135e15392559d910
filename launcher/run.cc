// `troupe run`

#include "runtime/run.h"

#include <gflags/gflags.h>

#include <filesystem>
#include <iostream>
#include <memory>
#include <utility>

#include "comm/host_collectives.h"
#include "comm/mpi_transport.h"
#include "job/report/forecast.h"
#include "launcher/command.h"
#include "launcher/job_flags.h"

DECLARE_int32(threads);
DEFINE_int64(steps, 0, "stop after step N, whatever the job says");
DEFINE_string(data_dir, "",
              "where the job's relative file names start; the default is the job's folder");
DEFINE_string(load, "", "read the variables' first values from this safetensors file");
DEFINE_string(save, "", "write every variable's final value to this safetensors file");
DEFINE_string(outputs, "", "write the job's outputs in the last step to this safetensors file");
DEFINE_string(metrics, "", "write a JSON line for each step and each evaluation to this file");
DEFINE_string(trace, "", "write every rank's actors and collectives to this Chrome trace");

namespace troupe {
namespace {

// All that a process works out before its ranks start.
struct Prepared {
  JobFile file;
  proto::RunOptions options;
  std::unique_ptr<CudaBackend> cuda;
  int ranks = 1;

  Process process() const { return {cuda.get(), &std::cout, &std::cerr}; }
};

// Only --save may replace a file that the run also reads, and only that of --load.
absl::Status CheckFilesDiffer(const std::string& job) {
  const std::vector<std::pair<std::string_view, std::string>> files = {{"the job", job},
                                                                       {"--load", FLAGS_load},
                                                                       {"--save", FLAGS_save},
                                                                       {"--outputs", FLAGS_outputs},
                                                                       {"--metrics", FLAGS_metrics},
                                                                       {"--trace", FLAGS_trace}};
  const auto resolve = [](const std::string& path) {
    std::error_code ignored;
    const std::filesystem::path full = std::filesystem::absolute(path, ignored);
    return path.empty() || std::filesystem::is_other(full, ignored)
               ? std::filesystem::path()
               : std::filesystem::weakly_canonical(full, ignored);
  };
  for (size_t later = 2; later < files.size(); ++later) {
    const std::filesystem::path path = resolve(files[later].second);
    for (size_t earlier = 0; earlier < later && !path.empty(); ++earlier) {
      if (files[earlier].first == "--load" && files[later].first == "--save") continue;
      if (resolve(files[earlier].second) != path) continue;
      return Refusal(files[later].first, " would overwrite ", files[earlier].first, ", ",
                     files[later].second);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<CudaBackend>> OpenCuda(std::optional<DeviceKind> wanted,
                                                      std::ostream* notices) {
  if (wanted == DeviceKind::kCpu) return nullptr;
  absl::StatusOr<std::unique_ptr<CudaBackend>> cuda = LoadCudaBackend();
  if (cuda.ok()) return cuda;
  if (wanted) return Refusal("cannot use cuda: ", cuda.status().message());
  if (notices != nullptr && !absl::IsNotFound(cuda.status())) {
    *notices << "troupe: note: using the CPU, because " << cuda.status().message() << '\n';
  }
  return nullptr;
}

// `world` is null outside mpirun.
absl::StatusOr<Prepared> Prepare(const Command& command, std::span<const std::string> arguments,
                                 const Transport* world) {
  constexpr int kMostThreadRanks = 512;
  TROUPE_ASSIGN_OR_RETURN(const std::string path, ParseArguments(command, arguments));
  TROUPE_RETURN_IF_ERROR(CheckFilesDiffer(path));
  Prepared prepared;
  TROUPE_ASSIGN_OR_RETURN(prepared.ranks, RanksFlag());
  if (prepared.ranks > kMostThreadRanks) {
    return Refusal("--ranks runs at most ", kMostThreadRanks, " ranks as threads; use mpirun");
  }
  if (world != nullptr && world->size() > 1) {
    if (IsGiven("ranks"))
      return Refusal("--ranks runs ranks as threads, so leave it out under mpirun");
    prepared.ranks = world->size();
  }
  std::ostream* notices = world == nullptr || world->rank() == 0 ? &std::cerr : nullptr;
  TROUPE_ASSIGN_OR_RETURN(JobFile written, ReadJob(path));
  TROUPE_ASSIGN_OR_RETURN(const std::optional<DeviceKind> wanted, WantedDevice(written));
  TROUPE_ASSIGN_OR_RETURN(prepared.cuda, OpenCuda(wanted, notices));
  TROUPE_ASSIGN_OR_RETURN(const Target target,
                          TargetOn(prepared.cuda ? DeviceKind::kCuda : DeviceKind::kCpu));
  TROUPE_ASSIGN_OR_RETURN(prepared.file,
                          LayOut(std::move(written), prepared.ranks, target, notices));
  if (IsGiven("memory_limit")) {
    TROUPE_ASSIGN_OR_RETURN(const Forecast forecast,
                            MakeForecast(prepared.file, prepared.ranks, target));
    TROUPE_RETURN_IF_ERROR(CheckMemoryLimit(forecast.FullestPlan()));
  }

  proto::RunOptions& options = prepared.options;
  if (IsGiven("steps")) options.set_steps(FLAGS_steps);
  options.set_data_dir(FLAGS_data_dir);
  options.set_load(FLAGS_load);
  options.set_save(FLAGS_save);
  options.set_outputs(FLAGS_outputs);
  options.set_metrics(FLAGS_metrics);
  options.set_trace(FLAGS_trace);
  options.set_threads(FLAGS_threads);
  options.set_one_op_per_actor(target.one_op_per_actor);
  return prepared;
}

absl::Status Run(const Command& command, std::span<const std::string> arguments, Transport* world) {
  const absl::StatusOr<Prepared> prepared = Prepare(command, arguments, world);
  if (world == nullptr || world->size() == 1) {
    if (!prepared.ok()) return prepared.status();
    return RunOnThreads(prepared->file, prepared->options, prepared->process(), prepared->ranks);
  }
  TROUPE_RETURN_IF_ERROR(AgreeOn(*world, prepared.status()));
  return RunRank(prepared->file, prepared->options, prepared->process(), *world);
}

int Main(const Command& command, std::span<const std::string> arguments) {
  // MPI starts first, so that even a bad flag is reported once. Its end waits for all ranks, so no
  // rank exits before rank 0 has said why.
  absl::StatusOr<std::unique_ptr<Transport>> world = LaunchedByMpi() ? NewMpiTransport() : nullptr;
  const absl::Status status = world.ok() ? Run(command, arguments, world->get()) : world.status();
  if (!world.ok() || *world == nullptr || (*world)->rank() == 0) PrintError(status);
  return ExitStatusOf(status);
}

}  // namespace

Command RunCommand() {
  return {"run", "Runs a job: a rank for each process under mpirun, or --ranks threads without it.",
          JobFlagsAnd({"steps", "data_dir", "load", "save", "outputs", "metrics", "trace"}), Main};
}

}  // namespace troupe
