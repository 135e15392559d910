// `troupe plan`

#include <gflags/gflags.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/utf8.h"
#include "job/compile.h"
#include "job/passes/print.h"
#include "job/report/forecast.h"
#include "job/report/format.h"
#include "launcher/command.h"
#include "launcher/job_flags.h"
#include "runtime/cuda/cuda_backend.h"
#include "runtime/observe/kernel_tally.h"

DEFINE_bool(json, false, "print the report as JSON");
DEFINE_bool(dot, false, "print the actor graph for Graphviz");
DEFINE_string(dump_passes, "", "write the graph after each pass of the compiler into this folder");

namespace troupe {
namespace {

// Files are numbered in the order of the passes, as in "00_import.txt". Those up to a pass
// that fails are written too.
absl::Status DumpPasses(const JobFile& file, int ranks, const Target& target,
                        const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return Refusal("--dump_passes: cannot make ", folder.string(), ": ", error.message());
  absl::Status written;
  int number = 0;
  const auto dump = [&](std::string_view pass, const Graph& graph) {
    const std::string name =
        absl::StrReplaceAll(absl::AsciiStrToLower(pass), {{" ", "_"}, {"-", "_"}});
    const std::filesystem::path path = folder / absl::StrFormat("%02d_%s.txt", number++, name);
    if (std::ofstream(path) << PrintableLines(ToString(graph)) << std::flush) return;
    written.Update(
        absl::DataLossError(absl::StrCat("--dump_passes: cannot write ", path.string())));
  };
  TROUPE_RETURN_IF_ERROR(CompileStep(file, ranks, target, dump).status());
  return written;
}

absl::Status Plan(const Command& command, std::span<const std::string> arguments) {
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> operands,
                          ParseArguments(command, arguments));
  if (FLAGS_json && FLAGS_dot) return Refusal("give --json or --dot, not both");
  TROUPE_ASSIGN_OR_RETURN(const int ranks, RanksFlag());
  TROUPE_ASSIGN_OR_RETURN(JobFile written, ReadJob(operands[0]));
  TROUPE_ASSIGN_OR_RETURN(std::optional<DeviceKind> device, WantedDevice(written));
  TROUPE_ASSIGN_OR_RETURN(const std::optional<proto::Hardware> hardware, HardwareFlag());
  if (!device && hardware)
    device = hardware->device() == "cuda" ? DeviceKind::kCuda : DeviceKind::kCpu;
  if (!device) device = LoadCudaBackend().ok() ? DeviceKind::kCuda : DeviceKind::kCpu;
  TROUPE_ASSIGN_OR_RETURN(const Target target, TargetOn(*device));
  TROUPE_ASSIGN_OR_RETURN(JobFile file,
                          LayOut(std::move(written), ranks, DefaultLayout::kDataParallel, target,
                                 {.notices = &std::cerr}));
  if (!FLAGS_dump_passes.empty())
    TROUPE_RETURN_IF_ERROR(DumpPasses(file, ranks, target, FLAGS_dump_passes));
  TROUPE_ASSIGN_OR_RETURN(
      const Forecast forecast,
      MakeForecast(std::move(file), ranks, target, PlanDetail::kSummary, TallyKernels));
  TROUPE_RETURN_IF_ERROR(CheckMemoryLimit(forecast.FullestPlan()));
  const auto format = FLAGS_json ? FormatJson : FLAGS_dot ? FormatDot : FormatText;
  std::cout << format(forecast) << std::flush;
  return std::cout ? absl::OkStatus() : absl::DataLossError("could not write the report");
}

int PlanMain(const Command& command, std::span<const std::string> arguments) {
  const absl::Status status = Plan(command, arguments);
  PrintError(status);
  return ExitStatusOf(status);
}

}  // namespace

Command PlanCommand() {
  return {
      "plan",
      "Shows a job's memory, collectives, kernels and modelled time. Needs no device and no data.",
      JobFlagsAnd({"json", "dot", "dump_passes"}), PlanMain};
}

}  // namespace troupe
