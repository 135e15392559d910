#include "launcher/ranks.h"

#include <gflags/gflags.h>

#include <iostream>
#include <optional>
#include <utility>

#include "comm/host_collectives.h"
#include "comm/mpi_transport.h"

DECLARE_int32(threads);
DEFINE_string(data_dir, "",
              "where the job's relative file names start; the default is the job's folder");
DEFINE_string(load, "", "read the variables' values from this safetensors file");

namespace troupe {
namespace {

class Launcher {
 public:
  // `world` is null unless mpirun started several processes.
  explicit Launcher(Transport* world) : world_(world) {
    launched_.process.progress = &std::cout;
    if (world == nullptr || world->rank() == 0) launched_.process.notices = &std::cerr;
  }

  absl::Status Run(const Command& command, std::span<const std::string> arguments,
                   DefaultLayout layout, const PrepareRanks& prepare) {
    const absl::Status read = Read(command, arguments, layout);
    const absl::StatusOr<RankMain> main = read.ok() ? prepare(launched_) : read;
    if (world_ == nullptr) return main.ok() ? RunOnThreads(launched_.ranks, *main) : main.status();
    TROUPE_RETURN_IF_ERROR(AgreeOn(*world_, main.status()));
    return (*main)(*world_);
  }

 private:
  absl::Status CountRanks() {
    constexpr int kMostThreadRanks = 256;
    TROUPE_ASSIGN_OR_RETURN(launched_.ranks, RanksFlag());
    if (launched_.ranks > kMostThreadRanks) {
      return Refusal("--ranks runs at most ", kMostThreadRanks, " ranks as threads; use mpirun");
    }
    if (world_ == nullptr) return absl::OkStatus();
    if (IsGiven("ranks"))
      return Refusal("--ranks runs ranks as threads, so leave it out under mpirun");
    launched_.ranks = world_->size();
    return absl::OkStatus();
  }

  absl::Status OpenCuda(std::optional<DeviceKind> wanted) {
    if (wanted == DeviceKind::kCpu) return absl::OkStatus();
    absl::StatusOr<std::unique_ptr<CudaBackend>> cuda = LoadCudaBackend();
    if (cuda.ok()) {
      cuda_ = *std::move(cuda);
      launched_.process.cuda = cuda_.get();
    } else if (wanted) {
      return Refusal("cannot use cuda: ", cuda.status().message());
    } else if (!absl::IsNotFound(cuda.status())) {
      launched_.process.Notify(absl::StrCat("using the CPU, because ", cuda.status().message()));
    }
    return absl::OkStatus();
  }

  absl::Status Read(const Command& command, std::span<const std::string> arguments,
                    DefaultLayout layout) {
    TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> operands,
                            ParseArguments(command, arguments));
    TROUPE_RETURN_IF_ERROR(CountRanks());
    TROUPE_ASSIGN_OR_RETURN(JobFile written, ReadJob(operands[0]));
    TROUPE_ASSIGN_OR_RETURN(const std::optional<DeviceKind> wanted, WantedDevice(written));
    TROUPE_RETURN_IF_ERROR(OpenCuda(wanted));
    TROUPE_ASSIGN_OR_RETURN(launched_.target,
                            TargetOn(cuda_ ? DeviceKind::kCuda : DeviceKind::kCpu));
    TROUPE_ASSIGN_OR_RETURN(launched_.file, LayOut(std::move(written), launched_.ranks, layout,
                                                   launched_.target, launched_.process.notices));
    launched_.options.set_data_dir(FLAGS_data_dir);
    launched_.options.set_load(FLAGS_load);
    launched_.options.set_threads(FLAGS_threads);
    return absl::OkStatus();
  }

  Transport* world_;
  std::unique_ptr<CudaBackend> cuda_;
  Launched launched_;
};

}  // namespace

int LaunchRanks(const Command& command, std::span<const std::string> arguments,
                DefaultLayout layout, const PrepareRanks& prepare) {
  // MPI starts first, so that even a bad flag is reported once. Its end waits for all ranks, so no
  // rank exits before rank 0 has said why.
  const absl::StatusOr<std::unique_ptr<Transport>> mpi =
      LaunchedByMpi() ? NewMpiTransport() : nullptr;
  Transport* world = mpi.ok() && *mpi != nullptr && (*mpi)->size() > 1 ? mpi->get() : nullptr;
  const absl::Status status =
      mpi.ok() ? Launcher(world).Run(command, arguments, layout, prepare) : mpi.status();
  if (world == nullptr || world->rank() == 0) PrintError(status);
  return ExitStatusOf(status);
}

}  // namespace troupe
