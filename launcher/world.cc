#include "launcher/world.h"

#include <gflags/gflags.h>
#include <glog/logging.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/utf8.h"
#include "comm/control/control_plane.h"
#include "comm/host_collectives.h"
#include "comm/host_name.h"
#include "comm/mpi_transport.h"
#include "comm/thread_transport.h"
#include "launcher/job_flags.h"
#include "launcher/log_file.h"
#include "runtime/drivers/run.h"

DEFINE_double(stall_timeout, 60,
              "end the run when a rank has been silent for N seconds, by default 60; 0 never does");
DEFINE_string(control_interface, "",
              "rank 0's network interface for heartbeats, as in eth0; the default is any");

namespace troupe {
namespace {

// How much longer than --stall_timeout MPI may take to start, and to finish.
constexpr int kMpiSeconds = 60;

void Print(std::string_view lines) {
  const std::string printable = PrintableLines(lines);
  std::fputs(printable.c_str(), stderr);
  LOG(ERROR) << printable;
}

// Other threads are stuck in collectives, so nothing can be unwound. mpirun ends the other ranks.
[[noreturn]] void EndProcess() {
  LOG(ERROR) << "ending with status 1, because a rank has failed, stalled or gone";
  std::_Exit(1);
}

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

std::optional<int64_t> NumberIn(const char* variable) {
  const char* const value = std::getenv(variable);
  if (int64_t number = 0; value != nullptr && absl::SimpleAtoi(value, &number)) return number;
  return std::nullopt;
}

// A batch script, or the shell of salloc, is one process whose SLURM_NTASKS only says what has been
// allocated. It is task 0, of no step or of one whose number is reserved.
bool LaunchedBySrun() {
  constexpr int64_t kFirstReservedStep = 0xFFFFFFF0;
  const int64_t step = NumberIn("SLURM_STEP_ID").value_or(-1);
  return (step >= 0 && step < kFirstReservedStep) || NumberIn("SLURM_PROCID").value_or(0) > 0;
}

// Processes that MPI has not joined would each train alone, into the same files. The innermost
// launcher counts: mpirun may use part of a Slurm allocation, and srun part of its tasks.
absl::Status CheckTaskCount(int processes) {
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "WORLD_SIZE"}) {
    const std::optional<int64_t> tasks = NumberIn(name);
    if (!tasks || (name == std::string_view("SLURM_NTASKS") && !LaunchedBySrun())) continue;
    if (tasks == processes) break;
    return Refusal(name, " is ", *tasks, ", but MPI sees ", processes,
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
  own.insert(own.end(), {"stall_timeout", "control_interface", "log_dir", "v"});
  return own;
}

int LaunchWorld(
    const Command& command, std::span<const std::string> arguments,
    const std::function<absl::Status(const World&, std::span<const std::string> operands)>& main) {
  // A bad flag is reported once, and so only when MPI has started.
  const absl::StatusOr<std::vector<std::string>> operands = ParseArguments(command, arguments);
  const absl::Status parsed = operands.ok() ? CheckTimeout() : operands.status();
  const double timeout = parsed.ok() ? FLAGS_stall_timeout : 0;
  const auto start = std::chrono::steady_clock::now();
  const auto seconds = [&] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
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
    const absl::Status logs =
        parsed.ok() ? OpenLogFile(plain.rank(), plain.size(), command.name, arguments) : parsed;
    LOG_IF(INFO, LaunchedByMpi()) << "starting MPI took " << seconds() << " s";
    const absl::StatusOr<int> ranks = logs.ok() ? CountRanks(plain.size()) : logs;
    TROUPE_RETURN_IF_ERROR(AgreeOn(plain, ranks.status()));
    TROUPE_RETURN_IF_ERROR(CheckSameCommand(plain, command.name));
    TROUPE_ASSIGN_OR_RETURN(
        plane, ControlPlane::Start(plain, activity,
                                   {timeout, FLAGS_control_interface, Print, EndProcess}));
    deadline = {};
    LOG(INFO) << "the control plane is up after " << seconds() << " s";
    WatchedTransport watched(plain, activity, [&](const absl::Status& reason) {
      LOG(ERROR) << "aborting the run: " << PrintableLines(reason.message());
      plane != nullptr ? plane->Fail(reason) : plain.Abort(reason);
    });
    return main({watched, activity, *ranks}, *operands);
  }();
  if (plain.rank() == 0) PrintError(status);
  LOG(INFO) << "ending with status " << ExitStatusOf(status) << " after " << seconds() << " s"
            << (status.ok() ? "" : ": " + PrintableLines(status.message()));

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
