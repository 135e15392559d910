// `troupe submit`, `jobs` and `cancel`

#include "launcher/submit.h"

#include <gflags/gflags.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <iostream>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/utf8.h"
#include "job/format/job_file.h"
#include "job/report/presets.h"
#include "launcher/attach.h"
#include "launcher/run.h"
#include "launcher/serve/protocol.h"
#include "runtime/drivers/overwrites.h"

DECLARE_string(data_dir);
DECLARE_string(load);
DECLARE_string(metrics);
DEFINE_string(pool, "", "the pool's folder; the default is ~/.local/state/troupe");
DEFINE_string(connect, "", "reach the pool over TCP, at PORT or HOST:PORT");
DEFINE_string(token_file, "", "the file with the secret that TCP needs");
DEFINE_bool(detach, false, "print the job's number and return, rather than follow it");
DEFINE_bool(follow, false, "print the job's output until it ends");

namespace troupe {
namespace {

namespace filesystem = std::filesystem;
using Operands = std::span<const std::string>;
using Record = proto::JobRecord;

// The pool has another working folder, so these go as absolute paths.
constexpr auto kPathFlags =
    std::to_array<std::string_view>({"data_dir", "load", "save", "save_average", "outputs", "trace",
                                     "checkpoint_dir", "crash_dir", "tensorboard"});

filesystem::path Absolute(const filesystem::path& path) {
  std::error_code ignored;
  return filesystem::absolute(path, ignored);
}

absl::StatusOr<PoolClient> Connect() {
  if (FLAGS_connect.empty()) {
    if (!FLAGS_token_file.empty()) return Refusal("--token_file needs --connect");
    TROUPE_ASSIGN_OR_RETURN(const filesystem::path folder, PoolFolder());
    absl::StatusOr<PoolClient> client = PoolClient::Connect({.path = folder / kSocketFile}, "");
    if (client.ok()) return client;
    return absl::UnavailableError(
        absl::StrCat(client.status().message(), "; is 'troupe serve' running on this host?"));
  }
  if (!FLAGS_pool.empty()) return Refusal("give --pool or --connect, not both");
  const absl::StatusOr<Address> address = ParseAddress(FLAGS_connect);
  TROUPE_RETURN_IF_ERROR(Annotate(address.status(), "--connect"));
  TROUPE_ASSIGN_OR_RETURN(std::string token, TokenFor("--connect"));
  return PoolClient::Connect(*address, std::move(token));
}

absl::StatusOr<int64_t> ParseId(const std::string& text) {
  if (int64_t id = 0; absl::SimpleAtoi(text, &id)) return id;
  return Refusal("'", text, "' is not a job's number; 'troupe jobs' lists them");
}

absl::Status Outcome(const Record& record) {
  if (record.state() == Record::SUCCEEDED) return absl::OkStatus();
  const std::string text =
      absl::StrCat("job ", record.id(), " ", StateOf(record), ": ", record.detail());
  return record.state() == Record::REFUSED ? Refusal(text) : absl::AbortedError(text);
}

absl::Status OpenMetrics(std::ofstream& metrics) {
  if (!FLAGS_metrics.empty()) metrics.open(FLAGS_metrics);
  if (metrics) return absl::OkStatus();
  return Refusal("cannot write ", FLAGS_metrics, ": ", std::generic_category().message(errno));
}

// Prints what `troupe run` would, on the same streams. A line's start stays in `text`.
void PrintLines(std::string& text) {
  size_t start = 0;
  for (size_t end = 0; (end = text.find('\n', start)) != std::string::npos; start = end + 1) {
    const std::string_view line = std::string_view(text).substr(start, end + 1 - start);
    (line.starts_with("troupe: ") ? std::cerr : std::cout) << PrintableLines(line) << std::flush;
  }
  text.erase(0, start);
}

absl::Status Follow(PoolClient& client, int64_t id, std::ofstream& metrics) {
  proto::Request request;
  proto::Request::Follow& follow = *request.mutable_follow();
  follow.set_id(id);
  follow.set_log_offset(0);
  if (metrics.is_open()) follow.set_metrics_offset(0);
  for (std::string log;;) {
    const absl::StatusOr<proto::Reply> reply = client.Ask(request);
    if (absl::IsUnavailable(reply.status())) {
      return absl::UnavailableError(absl::StrCat(reply.status().message(), ". Job ", id,
                                                 " stays in its queue; see 'troupe jobs'"));
    }
    TROUPE_RETURN_IF_ERROR(reply.status());
    PrintLines(log.append(reply->log()));
    follow.set_log_offset(follow.log_offset() + std::ssize(reply->log()));
    if (!reply->metrics().empty()) {
      follow.set_metrics_offset(follow.metrics_offset() + std::ssize(reply->metrics()));
      metrics << reply->metrics() << std::flush;
      if (!metrics) return absl::DataLossError(absl::StrCat("cannot write ", FLAGS_metrics));
    } else if (reply->log().empty()) {
      if (HasEnded(reply->job(0))) return Outcome(reply->job(0));
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }
}

void AddFlags(const std::vector<std::string>& names, proto::Submission& submission) {
  for (const std::string& name : names) {
    if (!IsGiven(name.c_str())) continue;
    std::string value = gflags::GetCommandLineFlagInfoOrDie(name.c_str()).current_value;
    if (std::ranges::count(kPathFlags, name) > 0 && !value.empty()) value = Absolute(value);
    if (name == "hardware" && !value.empty() && !FindPreset(value)) value = Absolute(value);
    submission.add_flag(absl::StrCat("--", name, "=", value));
  }
}

absl::StatusOr<proto::Submission> ReadSubmission(const filesystem::path& path) {
  proto::Submission submission;
  TROUPE_ASSIGN_OR_RETURN(*submission.mutable_job(), ReadPart(path, 0, kLargestSubmittedJob + 1));
  if (submission.job().size() > kLargestSubmittedJob) {
    return Refusal(path.string(), ": a pool takes jobs of up to ", kLargestSubmittedJob >> 20U,
                   " MiB");
  }
  // A slip of the pen should not wait for its turn in the queue.
  TROUPE_ASSIGN_OR_RETURN(const JobFile file, ParseJob(submission.job(), path));
  // The pool checks the files that it writes, and this one is the client's.
  proto::RunOptions own;
  own.set_data_dir(FLAGS_data_dir);
  own.set_load(FLAGS_load);
  own.set_metrics(FLAGS_metrics);
  TROUPE_RETURN_IF_ERROR(CheckNothingIsOverwritten(file, own));
  submission.set_name(file.job.name().empty() ? path.filename().string() : file.job.name());
  submission.set_path(Absolute(path).string());
  AddFlags(SubmittedFlags(), submission);
  return submission;
}

absl::Status Submit(Operands operands) {
  if (FLAGS_detach && !FLAGS_metrics.empty()) {
    return Refusal(
        "--metrics needs a client that follows the job; give it to 'troupe jobs ID --follow'");
  }
  proto::Request request;
  TROUPE_ASSIGN_OR_RETURN(*request.mutable_submit(), ReadSubmission(operands[0]));
  TROUPE_ASSIGN_OR_RETURN(PoolClient client, Connect());
  std::ofstream metrics;
  TROUPE_RETURN_IF_ERROR(OpenMetrics(metrics));
  TROUPE_ASSIGN_OR_RETURN(const proto::Reply reply, client.Ask(request));
  const int64_t id = reply.job(0).id();
  if (FLAGS_detach) {
    std::cout << id << '\n';
    return absl::OkStatus();
  }
  std::cerr << absl::StrCat("troupe: note: job ", id,
                            " is queued. Ctrl-C leaves it to the pool, and ", "'troupe cancel ", id,
                            "' stops it\n");
  return Follow(client, id, metrics);
}

void PrintTable(const proto::Reply& reply) {
  int width = 4;
  for (const Record& record : reply.job()) width = std::max<int>(width, record.name().size());
  const auto row = [&](const std::string& id, const std::string& state, const char* submitted,
                       const std::string& name, const std::string& detail) {
    const std::string line = absl::StrFormat("%5s  %-9s  %-16s  %-*s  %s", id, state, submitted,
                                             width, name, detail.substr(0, detail.find('\n')));
    std::cout << Printable(absl::StripTrailingAsciiWhitespace(line)) << '\n';
  };
  row("ID", "STATE", "SUBMITTED", "NAME", "DETAIL");
  for (const Record& record : reply.job()) {
    const std::time_t submitted = record.submitted();
    std::array<char, 32> text{};
    if (std::tm local{}; localtime_r(&submitted, &local) != nullptr) {
      std::strftime(text.data(), text.size(), "%F %R", &local);
    }
    row(absl::StrCat(record.id()), StateOf(record), text.data(), record.name(), record.detail());
  }
}

absl::Status Jobs(Operands operands) {
  if (FLAGS_follow && operands.empty()) return Refusal("--follow needs a job's number");
  if (!FLAGS_follow && !FLAGS_metrics.empty()) return Refusal("--metrics needs --follow");
  proto::Request request;
  request.set_list(true);
  if (!operands.empty()) {
    TROUPE_ASSIGN_OR_RETURN(const int64_t id, ParseId(operands[0]));
    request.mutable_follow()->set_id(id);
  }
  TROUPE_ASSIGN_OR_RETURN(PoolClient client, Connect());
  TROUPE_ASSIGN_OR_RETURN(const proto::Reply reply, client.Ask(request));
  if (!FLAGS_follow) {
    PrintTable(reply);
    return absl::OkStatus();
  }
  std::ofstream metrics;
  TROUPE_RETURN_IF_ERROR(OpenMetrics(metrics));
  return Follow(client, request.follow().id(), metrics);
}

absl::Status Cancel(Operands operands) {
  TROUPE_ASSIGN_OR_RETURN(const int64_t id, ParseId(operands[0]));
  proto::Request request;
  request.set_cancel(id);
  TROUPE_ASSIGN_OR_RETURN(PoolClient client, Connect());
  TROUPE_ASSIGN_OR_RETURN(const proto::Reply reply, client.Ask(request));
  std::cout << "job " << id
            << (HasEnded(reply.job(0)) ? " is cancelled\n" : " stops after its current step\n");
  return absl::OkStatus();
}

template <absl::Status (*kAction)(Operands)>
int ClientMain(const Command& command, std::span<const std::string> arguments) {
  const absl::StatusOr<std::vector<std::string>> operands = ParseArguments(command, arguments);
  const absl::Status status = operands.ok() ? kAction(*operands) : operands.status();
  PrintError(status);
  return ExitStatusOf(status);
}

std::vector<std::string> ClientFlags(std::vector<std::string> own,
                                     const std::vector<std::string>& last = {}) {
  own.insert(own.end(), {"pool", "connect", "token_file"});
  own.insert(own.end(), last.begin(), last.end());
  return own;
}

}  // namespace

std::vector<std::string> SubmittedFlags() {
  // The ranks are the pool's, and it keeps the metrics itself.
  std::vector<std::string> flags = RunFlags();
  std::erase(flags, "ranks");
  std::erase(flags, "metrics");
  return flags;
}

std::vector<std::string> SubmittedScriptFlags() {
  std::vector<std::string> flags = ScriptFlags();
  std::erase(flags, "ranks");
  return flags;
}

int SubmitScript(std::span<const std::string> arguments, const std::string& token) {
  const absl::Status status = [&] {
    const Command command = {
        .name = "attach", .flags = ClientFlags({}, SubmittedScriptFlags()), .operands = ""};
    TROUPE_RETURN_IF_ERROR(ParseArguments(command, arguments).status());
    proto::Request request;
    request.mutable_submit()->set_name("a training script");
    request.mutable_submit()->set_script_token(token);
    AddFlags(SubmittedScriptFlags(), *request.mutable_submit());
    TROUPE_ASSIGN_OR_RETURN(PoolClient client, Connect());
    TROUPE_ASSIGN_OR_RETURN(const proto::Reply reply, client.Ask(request));
    std::cerr << "troupe: note: the script is the pool's job " << reply.job(0).id() << '\n';
    std::ofstream no_metrics;
    return Follow(client, reply.job(0).id(), no_metrics);
  }();
  PrintError(status);
  return ExitStatusOf(status);
}

absl::StatusOr<filesystem::path> PoolFolder() {
  if (!FLAGS_pool.empty()) return Absolute(FLAGS_pool);
  const char* state = std::getenv("XDG_STATE_HOME");
  if (state != nullptr && *state == '/') return filesystem::path(state) / "troupe";
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') return Refusal("HOME is not set, so give --pool");
  return Absolute(home) / ".local/state/troupe";
}

absl::StatusOr<std::string> TokenFor(const char* needed_by) {
  constexpr size_t kShortestToken = 16;
  const std::string& path = FLAGS_token_file;
  if (path.empty()) {
    return Refusal(needed_by,
                   " needs --token_file; make one with "
                   "(umask 077; openssl rand -hex 32 >token)");
  }
  TROUPE_ASSIGN_OR_RETURN(std::string token, ReadPart(path, 0, 2 * Switchboard::kLongestToken));
  std::error_code ignored;
  const filesystem::perms others = filesystem::perms::group_all | filesystem::perms::others_all;
  if ((filesystem::status(path, ignored).permissions() & others) != filesystem::perms::none) {
    return Refusal("other users may open ", path, "; run chmod 600 on it");
  }
  absl::StripAsciiWhitespace(&token);
  if (token.size() >= kShortestToken && token.size() <= Switchboard::kLongestToken) return token;
  return Refusal(path, " must hold a token of ", kShortestToken, " to ", Switchboard::kLongestToken,
                 " characters");
}

std::vector<Command> ClientCommands() {
  return {{"submit", "Sends a job to a pool, and follows it.",
           ClientFlags({"detach", "metrics"}, SubmittedFlags()), ClientMain<Submit>},
          {"jobs", "Lists a pool's jobs, or shows or follows one.",
           ClientFlags({"follow", "metrics"}), ClientMain<Jobs>, "[ID]"},
          {"cancel", "Takes a job out of a pool's queue, or stops it with a checkpoint.",
           ClientFlags({}), ClientMain<Cancel>, "ID"}};
}

}  // namespace troupe
