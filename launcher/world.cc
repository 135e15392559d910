#include "launcher/world.h"

#include <gflags/gflags.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "comm/control/control_plane.h"
#include "comm/host_collectives.h"
#include "comm/host_name.h"
#include "comm/mpi_transport.h"
#include "comm/thread_transport.h"
#include "launcher/job_flags.h"
#include "runtime/drivers/run.h"

DEFINE_double(stall_timeout, 60,
              "end the run when a rank has been silent for N seconds, by default 60; 0 never does");
DEFINE_string(control_interface, "",
              "rank 0's network interface for heartbeats, as in eth0; the default is any");

namespace troupe {
namespace {

// How much longer than --stall_timeout MPI may take to start, and to finish.
constexpr int kMpiSeconds = 60;

void Print(std::string_view lines) { std::fwrite(lines.data(), 1, lines.size(), stderr); }

// Other threads are stuck in collectives, so nothing can be unwound. mpirun ends the other ranks.
[[noreturn]] void EndProcess() { std::_Exit(1); }

// Stands in for the control plane until that is up. Its end disarms it.
std::jthread StartDeadline(double seconds) {
  return std::jthread([seconds](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                           [] { return false; });
    if (stop.stop_requested()) return;
    Print(absl::StrCat("troupe: a rank on ", HostName(), " has not met all the others after ",
                       seconds, " s (--stall_timeout plus ", kMpiSeconds,
                       "): one has not started, or MPI uses a network that does not join them\n"));
    EndProcess();
  });
}

absl::Status CheckTimeout() {
  if (FLAGS_stall_timeout == 0 || (FLAGS_stall_timeout >= 0.1 && FLAGS_stall_timeout <= 1e6)) {
    return absl::OkStatus();
  }
  return Refusal("--stall_timeout must be 0, or from 0.1 to 1000000 seconds, not ",
                 FLAGS_stall_timeout);
}

// Processes that MPI has not joined would each train alone, into the same files. The innermost
// launcher counts: mpirun may use part of a Slurm allocation, and srun part of its tasks.
absl::Status CheckTaskCount(int processes) {
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "WORLD_SIZE"}) {
    const char* value = std::getenv(name);
    int tasks = 0;
    if (value == nullptr || !absl::SimpleAtoi(value, &tasks)) continue;
    if (tasks == processes) break;
    return Refusal(name, " is ", tasks, ", but MPI sees ", processes,
                   processes == 1 ? " process" : " processes",
                   ", so the tasks would train independent copies. Start them with Open MPI's "
                   "mpirun or with srun --mpi=pmix, or unset ",
                   name, " to run like this");
  }
  return absl::OkStatus();
}

absl::StatusOr<int> CountRanks(int processes) {
  constexpr int kMostThreadRanks = 256;
  TROUPE_RETURN_IF_ERROR(CheckTaskCount(processes));
  TROUPE_ASSIGN_OR_RETURN(const int threads, RanksFlag());
  if (threads > kMostThreadRanks) {
    return Refusal("--ranks runs at most ", kMostThreadRanks, " ranks as threads; use mpirun");
  }
  if (processes == 1) return threads;
  if (IsGiven("ranks"))
    return Refusal("--ranks runs ranks as threads, so leave it out under mpirun");
  return processes;
}

absl::Status CheckSameCommand(Transport& processes, std::string_view name) {
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> names, AllGatherStrings(processes, name));
  for (int rank = 1; rank < names.size(); ++rank) {
    if (names[rank] == names[0]) continue;
    return Refusal("ranks 0 and ", rank, " have different commands: ", names[0], " and ",
                   names[rank]);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status World::RunRanks(const RankMain& main) const {
  if (processes.size() > 1) return main(processes);
  return RunOnThreads(ranks, [&](Transport& thread) {
    WatchedTransport watched(thread, activity, nullptr);
    return main(watched);
  });
}

std::vector<std::string> WithWorldFlags(std::vector<std::string> own) {
  own.insert(own.end(), {"stall_timeout", "control_interface"});
  return own;
}

int LaunchWorld(
    const Command& command, std::span<const std::string> arguments,
    const std::function<absl::Status(const World&, std::span<const std::string> operands)>& main) {
  // A bad flag is reported once, and so only when MPI has started.
  const absl::StatusOr<std::vector<std::string>> operands = ParseArguments(command, arguments);
  const absl::Status parsed = operands.ok() ? CheckTimeout() : operands.status();
  const double timeout = parsed.ok() ? FLAGS_stall_timeout : 0;
  std::jthread deadline;
  if (LaunchedByMpi() && timeout > 0) deadline = StartDeadline(timeout + kMpiSeconds);
  absl::StatusOr<std::unique_ptr<Transport>> transport =
      LaunchedByMpi() ? NewMpiTransport() : std::move(NewThreadTransports(1)[0]);
  if (!transport.ok()) {
    PrintError(transport.status());
    return ExitStatusOf(transport.status());
  }

  Transport& plain = **transport;
  Activity activity;
  std::unique_ptr<ControlPlane> plane;
  const absl::Status status = [&] {
    const absl::StatusOr<int> ranks = parsed.ok() ? CountRanks(plain.size()) : parsed;
    TROUPE_RETURN_IF_ERROR(AgreeOn(plain, ranks.status()));
    TROUPE_RETURN_IF_ERROR(CheckSameCommand(plain, command.name));
    TROUPE_ASSIGN_OR_RETURN(
        plane, ControlPlane::Start(plain, activity,
                                   {timeout, FLAGS_control_interface, Print, EndProcess}));
    deadline = {};
    WatchedTransport watched(plain, activity, [&](const absl::Status& reason) {
      plane != nullptr ? plane->Fail(reason) : plain.Abort(reason);
    });
    return main({watched, activity, *ranks}, *operands);
  }();
  if (plain.rank() == 0) PrintError(status);

  // MPI's end waits for all ranks, so none exits before rank 0 has said why. That wait is watched
  // too.
  const std::shared_ptr<void> finished = activity.Attach(plain.rank(), [&] {
    return absl::StrCat("has finished", status.ok() ? "" : ": ", status.message());
  });
  activity.BeginWait("MPI_Finalize", kMpiSeconds);
  transport->reset();
  activity.EndWait();
  plane.reset();
  return ExitStatusOf(status);
}

}  // namespace troupe
