#include "launcher/ranks.h"

#include <gflags/gflags.h>
#include <glog/logging.h>

#include <iostream>
#include <utility>

#include "comm/control/watched_transport.h"
#include "comm/host_collectives.h"
#include "launcher/log_file.h"
#include "runtime/data/dataset.h"

DECLARE_int32(threads);
DEFINE_string(data_dir, "",
              "where the job's relative file names start; the default is the job's folder");
DEFINE_string(load, "", "read the variables' values from a safetensors file, index or folder");

namespace troupe {

absl::Status Launcher::OpenCuda(std::optional<DeviceKind> wanted, Process& process) {
  if (wanted == DeviceKind::kCpu) return absl::OkStatus();
  if (!cuda_) cuda_ = LoadCudaBackend();
  LOG_IF(INFO, !cuda_->ok()) << "no GPU is used, because " << cuda_->status().message();
  if (cuda_->ok()) {
    process.cuda = (*cuda_)->get();
  } else if (wanted) {
    return Refusal("cannot use cuda: ", cuda_->status().message());
  } else if (!absl::IsNotFound(cuda_->status())) {
    process.Notify(absl::StrCat("using the CPU, because ", cuda_->status().message()));
  }
  return absl::OkStatus();
}

absl::Status Launcher::ApplyFlags(std::optional<JobFile> written, DefaultLayout layout,
                                  Launched& launched) {
  Process& process = launched.process;
  const JobFile none;
  TROUPE_ASSIGN_OR_RETURN(const std::optional<DeviceKind> wanted,
                          WantedDevice(written ? *written : none));
  TROUPE_RETURN_IF_ERROR(OpenCuda(wanted, process));
  TROUPE_ASSIGN_OR_RETURN(launched.target,
                          TargetOn(process.cuda != nullptr ? DeviceKind::kCuda : DeviceKind::kCpu));
  if (written) {
    TROUPE_ASSIGN_OR_RETURN(launched.file, LayOut(*std::move(written), launched.ranks, layout,
                                                  launched.target, process));
  }
  launched.options.set_data_dir(FLAGS_data_dir);
  launched.options.set_load(FLAGS_load);
  launched.options.set_threads(FLAGS_threads);
  launched.options.set_memory_limit(launched.target.memory_limit);
  return absl::OkStatus();
}

absl::Status Launcher::Run(absl::StatusOr<std::optional<JobFile>> written, DefaultLayout layout,
                           Process process, const PrepareRanks& prepare) {
  process.before_firing = [&activity = world_.activity, hook = std::move(process.before_firing)](
                              int rank, const proto::Actor& actor) {
    activity.NoteProgress();
    if (hook) hook(rank, actor);
  };
  SharedDataset dataset;
  process.dataset = &dataset;
  process.log = LogForRank;
  Launched launched{.ranks = world_.ranks, .process = std::move(process)};
  const absl::Status read =
      written.ok() ? ApplyFlags(*std::move(written), layout, launched) : written.status();
  const absl::StatusOr<RankMain> main = read.ok() ? prepare(launched) : read;
  TROUPE_RETURN_IF_ERROR(AgreeOn(world_.processes, main.status()));
  return world_.RunRanks(*main);
}

int LaunchRanks(const Command& command, std::span<const std::string> arguments,
                DefaultLayout layout, const PrepareRanks& prepare, const std::atomic<bool>* stop) {
  return LaunchWorld(command, arguments, [&](const World& world, auto operands) {
    const Process process{
        .progress = &std::cout, .notices = world.leads() ? &std::cerr : nullptr, .stop = stop};
    absl::Status status = Launcher(world).Run(ReadJob(operands[0]), layout, process, prepare);
    if (!absl::IsCancelled(status)) return status;
    process.Notify(std::string(status.message()));
    return absl::OkStatus();
  });
}

}  // namespace troupe
