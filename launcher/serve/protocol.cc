#include "launcher/serve/protocol.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"

namespace troupe {
namespace {

using Record = proto::JobRecord;
using Request = proto::Request;

constexpr size_t kPartBytes = size_t{1} << 20U;
constexpr std::chrono::seconds kReplyLimit(120);

std::string LatestLine(const std::filesystem::path& log) {
  constexpr int64_t kLongestLine = 256;
  std::error_code error;
  const auto size = static_cast<int64_t>(std::filesystem::file_size(log, error));
  std::string tail = ReadPart(log, error ? 0 : size - kLongestLine, kLongestLine).value_or("");
  absl::StripTrailingAsciiWhitespace(&tail);
  return tail.substr(tail.rfind('\n') + 1);
}

absl::Status Follow(JobQueue& queue, const Request::Follow& follow, proto::Reply& reply) {
  if (follow.log_offset() < 0 || follow.metrics_offset() < 0) return Refusal("a negative offset");
  // The state is read first: once it says that the job has ended, the files are whole.
  TROUPE_ASSIGN_OR_RETURN(*reply.add_job(), queue.Find(follow.id()));
  const auto part = [&](const char* file, int64_t offset) {
    return ReadPart(queue.FolderOf(follow.id()) / file, offset, kPartBytes).value_or("");
  };
  if (follow.has_log_offset()) reply.set_log(part(kLogFile, follow.log_offset()));
  // A job that resumes first cuts its metrics back to its checkpoint.
  const bool steps = reply.job(0).state() == Record::RUNNING && queue.running().stepping;
  if (follow.has_metrics_offset() && (steps || HasEnded(reply.job(0)))) {
    reply.set_metrics(part(kMetricsFile, follow.metrics_offset()));
  }
  return absl::OkStatus();
}

absl::Status Serve(JobQueue& queue, const Request& request, proto::Reply& reply) {
  if (request.has_follow()) return Follow(queue, request.follow(), reply);
  if (request.has_list()) {
    for (Record& record : queue.List()) *reply.add_job() = std::move(record);
    return absl::OkStatus();
  }
  TROUPE_ASSIGN_OR_RETURN(*reply.add_job(), request.has_submit() ? queue.Add(request.submit())
                                                                 : queue.Cancel(request.cancel()));
  return absl::OkStatus();
}

}  // namespace

std::optional<proto::Reply> Answer(JobQueue& queue, std::string_view request) {
  Request parsed;
  if (!parsed.ParseFromString(request) || parsed.kind_case() == Request::KIND_NOT_SET) return {};
  proto::Reply reply;
  if (const absl::Status status = Serve(queue, parsed, reply); !status.ok()) {
    reply.set_error(status.message());
    reply.set_refused(absl::IsInvalidArgument(status));
  }
  for (Record& record : *reply.mutable_job()) {
    if (record.state() != Record::RUNNING) continue;
    record.set_detail(LatestLine(queue.FolderOf(record.id()) / kLogFile));
  }
  return reply;
}

PoolServer::PoolServer(std::unique_ptr<Switchboard> board, JobQueue& queue,
                       const std::atomic<bool>& closing)
    : board_(std::move(board)), thread_([this, &queue, &closing](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          if (closing) queue.running().stop = true;
          const auto event = board_->Next(std::chrono::milliseconds(50));
          if (!event || event->closed) continue;
          const std::optional<proto::Reply> reply = Answer(queue, event->text);
          reply ? board_->Send(event->line, reply->SerializeAsString()) : board_->Drop(event->line);
        }
      }) {}

absl::StatusOr<PoolClient> PoolClient::Connect(const Address& address, std::string token) {
  PoolClient client;
  client.address_ = address;
  client.token_ = std::move(token);
  TROUPE_ASSIGN_OR_RETURN(client.board_,
                          Switchboard::Create({.message_bytes = kPoolLimits.message_bytes}));
  TROUPE_RETURN_IF_ERROR(client.Dial());
  return client;
}

absl::Status PoolClient::Dial() {
  const absl::StatusOr<Switchboard::Line> line = board_->Dial({&address_, 1}, token_);
  if (!line.ok()) {
    return Annotate(line.status(), absl::StrCat("cannot reach a pool at ", ToString(address_)));
  }
  line_ = *line;
  return absl::OkStatus();
}

absl::StatusOr<std::string> PoolClient::Exchange(const Request& request) {
  board_->Send(line_, request.SerializeAsString());
  std::optional<Switchboard::Event> event = board_->Next(kReplyLimit);
  if (event && !event->closed) return std::move(event->text);
  board_->Drop(line_);
  return absl::UnavailableError(absl::StrCat("lost the pool at ", ToString(address_), ": ",
                                             event ? event->text : "no answer in time"));
}

absl::StatusOr<proto::Reply> PoolClient::Ask(const Request& request) {
  absl::StatusOr<std::string> bytes = Exchange(request);
  // A follower is dropped when it is idle, as behind a full pager, or to make room for another
  // caller.
  constexpr int kMostRedials = 10;
  for (int redial = 0; redial < kMostRedials && !bytes.ok() && request.has_follow() && Dial().ok();
       ++redial) {
    bytes = Exchange(request);
  }
  TROUPE_RETURN_IF_ERROR(bytes.status());
  proto::Reply reply;
  if (!reply.ParseFromString(*bytes) ||
      (reply.error().empty() && !request.has_list() && reply.job_size() != 1)) {
    return absl::InternalError(absl::StrCat("the pool at ", ToString(address_), " makes no sense"));
  }
  if (reply.error().empty()) return reply;
  return reply.refused() ? Refusal(reply.error()) : absl::InternalError(reply.error());
}

}  // namespace troupe
