// `troupe run`

#include "runtime/run.h"

#include <gflags/gflags.h>

#include <filesystem>
#include <utility>

#include "job/report/forecast.h"
#include "launcher/command.h"
#include "launcher/job_flags.h"
#include "launcher/ranks.h"

DEFINE_int64(steps, 0, "stop after step N, whatever the job says");
DEFINE_string(save, "", "write every variable's final value to this safetensors file");
DEFINE_string(outputs, "", "write the job's outputs in the last step to this safetensors file");
DEFINE_string(metrics, "", "write a JSON line for each step and each evaluation to this file");
DEFINE_string(trace, "", "write every rank's actors and collectives to this Chrome trace");
DEFINE_bool(
    communication_thread, false,
    "overlap a CPU rank's collectives with its compute; the default if it has a spare core");

namespace troupe {
namespace {

// Only --save may replace a file that the run also reads, and only that of --load.
absl::Status CheckFilesDiffer(const std::string& job, const std::string& load) {
  const std::vector<std::pair<std::string_view, std::string>> files = {{"the job", job},
                                                                       {"--load", load},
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

absl::StatusOr<RankMain> Prepare(Launched& launched) {
  proto::RunOptions& options = launched.options;
  TROUPE_RETURN_IF_ERROR(CheckFilesDiffer(launched.file.name, options.load()));
  if (IsGiven("memory_limit")) {
    TROUPE_ASSIGN_OR_RETURN(const Forecast forecast,
                            MakeForecast(launched.file, launched.ranks, launched.target));
    TROUPE_RETURN_IF_ERROR(CheckMemoryLimit(forecast.FullestPlan()));
  }
  if (IsGiven("steps")) options.set_steps(FLAGS_steps);
  if (IsGiven("communication_thread")) options.set_communication_thread(FLAGS_communication_thread);
  options.set_save(FLAGS_save);
  options.set_outputs(FLAGS_outputs);
  options.set_metrics(FLAGS_metrics);
  options.set_trace(FLAGS_trace);
  options.set_one_op_per_actor(launched.target.one_op_per_actor);
  return [&](Transport& host) {
    return RunRank(launched.file, launched.options, launched.process, host);
  };
}

int Main(const Command& command, std::span<const std::string> arguments) {
  return LaunchRanks(command, arguments, DefaultLayout::kDataParallel, Prepare);
}

}  // namespace

Command RunCommand() {
  return {"run", "Runs a job: a rank for each process under mpirun, or --ranks threads without it.",
          JobFlagsAnd({"steps", "data_dir", "load", "save", "outputs", "metrics", "trace",
                       "communication_thread"}),
          Main};
}

}  // namespace troupe
