// `troupe plan`

#include <gflags/gflags.h>

#include <iostream>
#include <utility>

#include "job/report/forecast.h"
#include "job/report/format.h"
#include "launcher/command.h"
#include "launcher/job_flags.h"
#include "runtime/cuda/cuda_backend.h"

DEFINE_bool(json, false, "print the report as JSON");
DEFINE_bool(dot, false, "print the actor graph for Graphviz");

namespace troupe {
namespace {

absl::Status Plan(const Command& command, std::span<const std::string> arguments) {
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> operands,
                          ParseArguments(command, arguments));
  if (FLAGS_json && FLAGS_dot) return Refusal("give --json or --dot, not both");
  TROUPE_ASSIGN_OR_RETURN(const int ranks, RanksFlag());
  TROUPE_ASSIGN_OR_RETURN(JobFile written, ReadJob(operands[0]));
  TROUPE_ASSIGN_OR_RETURN(std::optional<DeviceKind> device, WantedDevice(written));
  if (!device) device = LoadCudaBackend().ok() ? DeviceKind::kCuda : DeviceKind::kCpu;
  TROUPE_ASSIGN_OR_RETURN(const Target target, TargetOn(*device));
  TROUPE_ASSIGN_OR_RETURN(
      const JobFile file,
      LayOut(std::move(written), ranks, DefaultLayout::kDataParallel, target, &std::cerr));
  TROUPE_ASSIGN_OR_RETURN(const Forecast forecast, MakeForecast(file, ranks, target));
  TROUPE_RETURN_IF_ERROR(CheckMemoryLimit(forecast.FullestPlan()));
  const auto format = FLAGS_json ? FormatJson : FLAGS_dot ? FormatDot : FormatText;
  std::cout << format(forecast) << std::flush;
  return std::cout ? absl::OkStatus() : absl::DataLossError("could not write the report");
}

int Main(const Command& command, std::span<const std::string> arguments) {
  const absl::Status status = Plan(command, arguments);
  PrintError(status);
  return ExitStatusOf(status);
}

}  // namespace

Command PlanCommand() {
  return {"plan",
          "Shows a job's memory, collectives and modelled time. Needs no device and no data.",
          JobFlagsAnd({"json", "dot"}), Main};
}

}  // namespace troupe
