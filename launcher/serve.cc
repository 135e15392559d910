// `troupe serve`

#include <gflags/gflags.h>
#include <glog/logging.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <optional>
#include <thread>
#include <utility>

#include "base/utf8.h"
#include "comm/host_collectives.h"
#include "comm/host_name.h"
#include "launcher/attach.h"
#include "launcher/run.h"
#include "launcher/serve/protocol.h"
#include "launcher/signals.h"
#include "launcher/submit.h"

DEFINE_string(listen, "", "also listen on TCP, at PORT (on loopback) or HOST:PORT");
DEFINE_int32(retries, 3, "how often a job starts again after the pool died under it; by default 3");

namespace troupe {
namespace {

namespace filesystem = std::filesystem;

constexpr int64_t kDefaultCheckpointEvery = 1000;
// MPI spins while it waits, so idle ranks sleep, and ask for work this often.
constexpr std::chrono::milliseconds kBetweenPolls(100);

// Gives a job what it needs to be followed, and to resume.
void KeepInFolder(const filesystem::path& folder, Launched& launched) {
  proto::RunOptions& options = launched.options;
  options.set_metrics(folder / kMetricsFile);
  if (options.crash_dir().empty()) options.set_crash_dir(folder);
  if (!launched.file.job.has_train()) {
    // The pool's own flags are for the jobs that train.
    options.clear_checkpoint_every();
    options.clear_checkpoint_keep();
    return;
  }
  if (options.checkpoint_dir().empty()) options.set_checkpoint_dir(folder / "checkpoints");
  if (!IsGiven("checkpoint_every")) options.set_checkpoint_every(kDefaultCheckpointEvery);
}

// Every process has one. Only the first holds the queue and listens.
class Pool {
 public:
  Pool(const World& world, const std::atomic<bool>& closing)
      : world_(world), closing_(closing), launcher_(world) {}

  absl::Status Serve() {
    TROUPE_RETURN_IF_ERROR(AgreeOn(world_.processes, world_.leads() ? Open() : absl::OkStatus()));
    while (AgreeOn(world_.processes, closing_ ? absl::CancelledError() : absl::OkStatus()).ok()) {
      TROUPE_ASSIGN_OR_RETURN(
          const std::vector<std::string> sent,
          AllGatherStrings(world_.processes,
                           queue_ ? queue_->StartNext().SerializeAsString() : ""));
      proto::Assignment assignment;
      if (!assignment.ParseFromString(sent[0])) return absl::InternalError("a damaged assignment");
      if (assignment.id() == 0) {
        std::this_thread::sleep_for(kBetweenPolls);
        continue;
      }
      LOG(INFO) << "job " << assignment.id() << " starts";
      const absl::Status result = Run(assignment.submission(), assignment.folder());
      LOG(INFO) << "job " << assignment.id() << " ends: " << Printable(result.ToString());
      if (queue_) queue_->Finish(assignment.id(), result);
    }
    if (queue_) std::cout << "the pool has closed, and keeps its queue" << std::endl;
    return absl::OkStatus();
  }

 private:
  absl::Status Open() {
    if (FLAGS_retries < 0) return Refusal("--retries must be 0 or more, not ", FLAGS_retries);
    TROUPE_RETURN_IF_ERROR(WantedDevice({}).status());
    TROUPE_RETURN_IF_ERROR(TargetOn(DeviceKind::kCpu).status());
    TROUPE_ASSIGN_OR_RETURN(const filesystem::path folder, PoolFolder());
    TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Switchboard> board, Switchboard::Create(kPoolLimits));
    TROUPE_ASSIGN_OR_RETURN(const std::string tcp, ListenOnTcp(*board));
    // The queue's lock shows that a socket in the folder is a dead pool's.
    TROUPE_ASSIGN_OR_RETURN(queue_, JobQueue::Open(folder, FLAGS_retries, std::cout));
    TROUPE_ASSIGN_OR_RETURN(const Address socket,
                            board->Listen({.path = folder / kSocketFile}, ""));
    std::cout << absl::StrCat("a pool of ", world_.ranks, world_.ranks == 1 ? " rank" : " ranks",
                              " on ", HostName(), " listens at ", ToString(socket), tcp, "\n")
              << std::flush;
    server_.emplace(std::move(board), *queue_, closing_);
    return absl::OkStatus();
  }

  // Returns the words that say where.
  static absl::StatusOr<std::string> ListenOnTcp(Switchboard& board) {
    if (FLAGS_listen.empty() && IsGiven("token_file"))
      return Refusal("--token_file needs --listen");
    if (FLAGS_listen.empty()) return "";
    const absl::StatusOr<Address> wanted = ParseAddress(FLAGS_listen);
    TROUPE_RETURN_IF_ERROR(Annotate(wanted.status(), "--listen"));
    TROUPE_ASSIGN_OR_RETURN(std::string token, TokenFor("--listen"));
    TROUPE_ASSIGN_OR_RETURN(const Address address, board.Listen(*wanted, std::move(token)));
    if (!address.host.starts_with("127.") && address.host != "::1") {
      std::cerr
          << "troupe: note: TCP is not encrypted, and whoever sees the token can read and write "
             "your files; prefer loopback and an ssh tunnel\n";
    }
    return absl::StrCat(" and ", ToString(address));
  }

  static absl::StatusOr<std::optional<JobFile>> Read(const proto::Submission& submission) {
    const bool is_script = !submission.script_token().empty();
    const std::vector<std::string> flags(submission.flag().begin(), submission.flag().end());
    const Command command = {.name = "submit",
                             .flags = is_script ? SubmittedScriptFlags() : SubmittedFlags(),
                             .operands = ""};
    TROUPE_RETURN_IF_ERROR(ParseArguments(command, flags).status());
    if (is_script) return std::nullopt;
    return ParseJob(submission.job(), submission.path());
  }

  absl::Status Run(const proto::Submission& submission, const filesystem::path& folder) {
    const gflags::FlagSaver pools_own_flags;
    Process process{.stop = &closing_};
    // Notices come from other threads than progress does, so each has a stream.
    std::ofstream progress;
    std::ofstream notices;
    if (queue_) {
      for (std::ofstream* stream : {&progress, &notices}) {
        stream->open(folder / kLogFile, std::ios::app);
        *stream << std::unitbuf;
      }
      JobQueue::Running& running = queue_->running();
      process = {.progress = &progress,
                 .notices = &notices,
                 .before_firing = [&running](int, const proto::Actor&) { running.stepping = true; },
                 .stop = &running.stop};
    }
    return launcher_.Run(
        Read(submission), DefaultLayout::kDataParallel, process, [&](Launched& launched) {
          if (!submission.script_token().empty()) {
            // A script resumes by itself, so the pool's checkpoints are not for it.
            absl::StatusOr<RankMain> main = PrepareScript(launched, submission.script_token());
            if (launched.options.checkpoint_dir().empty())
              launched.options.clear_checkpoint_every();
            return main;
          }
          absl::StatusOr<RankMain> main = PrepareRun(launched);
          KeepInFolder(folder, launched);
          return main;
        });
  }

  const World& world_;
  const std::atomic<bool>& closing_;
  Launcher launcher_;
  std::unique_ptr<JobQueue> queue_;
  std::optional<PoolServer> server_;
};

int ServeMain(const Command& command, std::span<const std::string> arguments) {
  const StopSignals signals(OnBrokenPipe::kGoOn);
  return LaunchWorld(command, arguments, [&](const World& world, auto /*operands*/) {
    return Pool(world, signals.stop()).Serve();
  });
}

}  // namespace

std::vector<Command> ServeCommands() {
  std::vector<Command> commands = ClientCommands();
  commands.insert(commands.begin(),
                  {"serve", "Keeps a pool of ranks up, and runs the jobs that are submitted to it.",
                   WithWorldFlags({"pool", "listen", "token_file", "retries", "ranks", "device",
                                   "threads", "checkpoint_every", "checkpoint_keep"}),
                   ServeMain, ""});
  return commands;
}

}  // namespace troupe
