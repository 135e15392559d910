#include "runtime/script/line.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#include "comm/host_collectives.h"
#include "comm/host_name.h"
#include "google/protobuf/json/json.h"

namespace troupe {
namespace {

namespace json = google::protobuf::json;
using Clock = std::chrono::steady_clock;
using Milliseconds = Switchboard::Duration;

// The script is waiting for the address, so one that has not called by then is gone.
constexpr std::chrono::seconds kTimeToCall(30);
constexpr size_t kLargestMessage = size_t{2000} << 20U;
// What a rank tells the others in each round ends in one of these, or is empty.
constexpr char kRequest = 'R';
constexpr char kLeave = 'L';
constexpr char kNoCall = 'N';

absl::StatusOr<ScriptMessage> Parse(std::string text) {
  uint32_t length = 0;
  if (text.size() >= sizeof(length)) std::memcpy(&length, text.data(), sizeof(length));
  if (sizeof(length) + length > text.size()) return Refusal("the script sent a damaged request");
  ScriptMessage message{.text = std::move(text), .bytes_start = sizeof(length) + length};
  const std::string_view header = std::string_view(message.text).substr(sizeof(length), length);
  TROUPE_RETURN_IF_ERROR(Annotate(json::JsonStringToMessage(header, &message.request),
                                  "the Python package is of another release than this command"));
  return message;
}

}  // namespace

absl::StatusOr<ScriptLine> ScriptLine::Open(Transport& host, const Invitation& invitation,
                                            std::ostream* out) {
  ScriptLine line(host);
  TROUPE_RETURN_IF_ERROR(
      AgreeOn(host, host.rank() == 0 ? line.Listen(invitation, *out) : absl::OkStatus()));
  return line;
}

absl::Status ScriptLine::Listen(const Invitation& invitation, std::ostream& out) {
  constexpr size_t kShortestToken = 16;
  if (invitation.token.size() < kShortestToken) {
    return Refusal("rank 0 got no token from the script. A launcher must pass its standard input ",
                   "on to rank 0");
  }
  const std::vector<std::string> hosts = invitation.network == NetworkIdentity()
                                             ? std::vector{std::string(kLoopback)}
                                             : InterfaceAddresses(invitation.interface);
  if (hosts.empty()) return Refusal(HostName(), " has no address that the script could reach");
  TROUPE_ASSIGN_OR_RETURN(board_, Switchboard::Create({.message_bytes = kLargestMessage}));
  std::string announcement = "listening for the script at";
  for (const std::string& name : hosts) {
    TROUPE_ASSIGN_OR_RETURN(const Address address, board_->Listen({name}, invitation.token));
    absl::StrAppend(&announcement, " ", ToString(address));
  }
  out << announcement << '\n' << std::flush;
  return absl::OkStatus();
}

std::string ScriptLine::Poll(Milliseconds limit) {
  std::optional<Switchboard::Event> event = board_->Next(limit);
  if (!line_ && event && !event->closed) {
    line_ = event->line;
    board_->StopListening();
  }
  if (!line_ && Clock::now() - opened_ > kTimeToCall) return {kNoCall};
  // A script tries all the addresses, and may have been let in at several.
  if (!event || event->line != line_) return "";
  return event->closed ? std::string{kLeave} : std::move(event->text) + kRequest;
}

absl::StatusOr<std::optional<ScriptMessage>> ScriptLine::Next(const std::atomic<bool>* stop) {
  constexpr Milliseconds kLongestPause(20);
  for (const Clock::time_point start = Clock::now();;) {
    // MPI spins while it waits, so the other ranks sleep, for a small share of the wait so far.
    const Milliseconds pause =
        std::min(std::chrono::floor<Milliseconds>((Clock::now() - start) / 16), kLongestPause);
    std::string mine;
    if (stop != nullptr && *stop) {
      mine = {kLeave};
    } else if (board_ != nullptr) {
      mine = Poll(pause + Milliseconds(1));
    } else {
      std::this_thread::sleep_for(pause);
    }
    TROUPE_ASSIGN_OR_RETURN(std::vector<std::string> said, AllGatherStrings(*host_, mine));
    if (std::ranges::count(said, std::string{kLeave}) > 0) return std::nullopt;
    if (said[0].empty()) continue;
    if (said[0].back() == kNoCall) {
      return absl::DeadlineExceededError(absl::StrCat(
          "no script called within ", kTimeToCall.count(), " s; a firewall may be in its way"));
    }
    said[0].pop_back();
    return Parse(std::move(said[0]));
  }
}

void ScriptLine::Reply(const proto::ScriptReply& reply, std::string_view bytes) {
  if (!line_) return;
  std::string header;
  if (!json::MessageToJsonString(reply, &header, {.preserve_proto_field_names = true}).ok())
    header = R"({"error": "the reply is not UTF-8"})";
  const auto length = static_cast<uint32_t>(header.size());
  const std::string_view prefix(reinterpret_cast<const char*>(&length), sizeof(length));
  board_->Send(*line_, absl::StrCat(prefix, header, bytes));
}

}  // namespace troupe
