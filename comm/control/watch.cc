#include "comm/control/watch.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace troupe {
namespace {

using Message = proto::ControlMessage;

// How long a report waits for a rank's part of it.
constexpr Seconds kAnswerLimit(2);

std::string Text(Seconds time) {
  return absl::StrFormat("%.*f s", time.count() < 10, time.count());
}

// As in "rank 1 on alder and ranks 4-7 on birch". The ranks ascend.
std::string Name(const WatchContext& context, std::span<const int> ranks) {
  constexpr int kMostRuns = 8;
  std::string text;
  for (int runs = 0; !ranks.empty(); ++runs) {
    if (runs == kMostRuns) return absl::StrCat(text, " and ", ranks.size(), " more");
    const std::string& host = context.hosts[ranks[0]];
    size_t length = 1;
    while (length < ranks.size() && ranks[length] == ranks[0] + length &&
           context.hosts[ranks[length]] == host) {
      ++length;
    }
    if (runs > 0) text += length == ranks.size() ? " and " : ", ";
    absl::StrAppend(&text, length == 1 ? "rank " : "ranks ", ranks[0],
                    length == 1 ? "" : absl::StrCat("-", ranks[length - 1]), " on ", host);
    ranks = ranks.subspan(length);
  }
  return text;
}

std::string Name(const WatchContext& context, int rank) { return Name(context, {&rank, 1}); }

std::string Section(std::string_view who, std::string_view waits) {
  std::string text = absl::StrCat("  ", who, ":\n");
  for (const std::string_view line : absl::StrSplit(waits, '\n', absl::SkipEmpty())) {
    absl::StrAppend(&text, "    ", line, "\n");
  }
  return text;
}

std::string Lost(std::string_view who, std::string_view why) {
  return absl::StrCat("lost ", who, " (", why, "): it has crashed or was killed");
}

std::string Silent(std::string_view who, Seconds timeout) {
  return absl::StrCat("no heartbeat from ", who, " for ", Text(timeout),
                      " (--stall_timeout): stopped, or cut off by the network");
}

}  // namespace

void Supervisor::Receive(int rank, const Message& message) {
  Peer& peer = peers_[rank];
  if (state_ == State::kOver || peer.lost) return;
  peer.silence = {};
  switch (message.kind_case()) {
    case Message::kHeartbeat:
      if (message.heartbeat().progress() != peer.heartbeat.progress()) {
        since_progress_ = all_waiting_ = noted_ = {};
      }
      peer.heartbeat = message.heartbeat();
      break;
    case Message::kGoodbye:
      peer.finished = true;
      if (state_ != State::kEnding && std::ranges::all_of(peers_, &Peer::finished)) {
        state_ = State::kOver;
        Broadcast(message);
      }
      break;
    case Message::kWaits:
      peer.waits = message.waits();
      ReportIfReady();
      break;
    case Message::kFailure:
      // Later failures follow from the first.
      if (state_ != State::kEnding) {
        Alarm(absl::StrCat(Name(context_, rank), " failed: ", message.failure()));
      }
      break;
    case Message::kEnd:
      // It took this rank for lost, and has reported that. The others have, or soon will.
      if (state_ == State::kEnding) {
        peer.lost = true;
        return ReportIfReady();
      }
      context_.Print(absl::StrCat("troupe: ", Name(context_, rank), " has given up on ",
                                  Name(context_, 0), "\n"));
      return End();
    default:
      Lose(rank, "it sent a message that makes no sense");
  }
}

void Supervisor::Lose(int rank, std::string_view why) {
  if (state_ == State::kOver || std::exchange(peers_[rank].lost, true)) return;
  Alarm(Lost(Name(context_, rank), why));
}

void Supervisor::Tick(Seconds elapsed) {
  if (state_ == State::kOver) return;
  Message message;
  message.mutable_heartbeat();
  Broadcast(message);

  since_asking_ += elapsed;
  for (Peer& peer : peers_) peer.silence += elapsed;
  const auto working = [](const Peer& peer) { return peer.heartbeat.working(); };
  const auto waiting = [](const Peer& peer) { return peer.heartbeat.has_waiting_seconds(); };
  since_progress_ = std::ranges::any_of(peers_, working) ? since_progress_ + elapsed : Seconds();
  all_waiting_ = std::ranges::all_of(peers_, waiting) ? all_waiting_ + elapsed : Seconds();
  if (state_ != State::kEnding) CheckSilence();
  if (state_ == State::kWatching) CheckProgress();
  ReportIfReady();
}

void Supervisor::CheckSilence() {
  if (std::ranges::max(peers_, {}, &Peer::silence).silence <= context_.timeout) return;
  // The ranks of a host that is cut off fall silent a heartbeat apart.
  std::vector<int> silent;
  for (int rank = 0; rank < peers_.size(); ++rank) {
    if (peers_[rank].silence <= context_.timeout * 0.75) continue;
    peers_[rank].lost = true;
    silent.push_back(rank);
  }
  Alarm(Silent(Name(context_, silent), context_.timeout));
}

void Supervisor::CheckProgress() {
  Seconds allowance{};
  for (const Peer& peer : peers_) {
    allowance = std::max(allowance, Seconds(peer.heartbeat.waiting_seconds()));
  }
  if (all_waiting_ > context_.timeout + allowance) {
    Alarm(absl::StrCat("all ranks are alive, but have waited for each other for ",
                       Text(all_waiting_),
                       " (--stall_timeout): the network that MPI uses may be down"));
  } else if (since_progress_ > std::max(kTimeoutsBeforeNote * context_.timeout, 2 * noted_)) {
    noted_ = since_progress_;
    context_.Print(absl::StrCat("troupe: note: no rank has made progress for ", Text(noted_),
                                "; all are alive, so the run goes on\n"));
    AskForWaits(State::kNoting);
  }
}

// The cause goes out at once: a launcher that has seen a rank die soon kills the others.
void Supervisor::Alarm(std::string_view cause) {
  context_.Print(absl::StrCat("troupe: ", cause, "\n"));
  if (state_ != State::kEnding) AskForWaits(State::kEnding);
  ReportIfReady();
}

void Supervisor::AskForWaits(State state) {
  state_ = state;
  since_asking_ = {};
  Message message;
  message.set_describe_waits(true);
  for (int rank = 0; rank < peers_.size(); ++rank) {
    peers_[rank].waits.reset();
    if (!peers_[rank].lost) context_.SendToMember(rank, message);
  }
}

void Supervisor::ReportIfReady() {
  if (state_ != State::kNoting && state_ != State::kEnding) return;
  const auto answered = [](const Peer& peer) { return peer.lost || peer.waits.has_value(); };
  if (since_asking_ < kAnswerLimit && !std::ranges::all_of(peers_, answered)) return;

  // Ranks that wait alike share a section.
  std::map<std::string, std::vector<int>> alike;
  for (int rank = 0; rank < peers_.size(); ++rank) {
    if (!peers_[rank].lost) alike[peers_[rank].waits.value_or("gave no answer")].push_back(rank);
  }
  std::map<int, std::string> sections;
  for (const auto& [waits, ranks] : alike)
    sections[ranks[0]] = Section(Name(context_, ranks), waits);
  std::string report;
  for (const auto& [first_rank, section] : sections) report += section;
  context_.Print(report);

  if (state_ == State::kEnding) return End();
  state_ = State::kWatching;
}

// The lost ranks are told too, so that one which wakes does not blame rank 0.
void Supervisor::End() {
  state_ = State::kOver;
  Message message;
  message.set_end(true);
  Broadcast(message);
  context_.End();
}

void Supervisor::Broadcast(const Message& message) {
  for (int rank = 0; rank < peers_.size(); ++rank) context_.SendToMember(rank, message);
}

void Member::Receive(const Message& message) {
  if (over_ || alone_) return;
  silence_ = {};
  switch (message.kind_case()) {
    case Message::kHeartbeat:
      break;
    case Message::kGoodbye:
      over_ = true;
      break;
    case Message::kDescribeWaits:
      context_.StartDescribing();
      break;
    case Message::kEnd:
      End();
      break;
    default:
      ReportAlone(Lost(Name(context_, 0), "it sent a message that makes no sense"));
  }
}

void Member::LoseSupervisor(std::string_view why) {
  // Rank 0's goodbye can be lost as it exits, which must not fail a run that has succeeded.
  if (finished_ && !failure_ && !alone_) over_ = true;
  ReportAlone(Lost(Name(context_, 0), why));
}

void Member::Tick(Seconds elapsed, const proto::Heartbeat& heartbeat) {
  if (over_) return;
  Message message;
  *message.mutable_heartbeat() = heartbeat;
  context_.SendToSupervisor(message);

  silence_ += elapsed;
  if (alone_ || failure_) ending_ += elapsed;
  if (alone_) {
    if (ending_ > kAnswerLimit) End();
  } else if (silence_ > context_.timeout) {
    ReportAlone(Silent(Name(context_, 0), context_.timeout));
  } else if (ending_ > 2 * kAnswerLimit) {
    ReportAlone(absl::StrCat(Name(context_, 0), " does not answer"));
  }
}

void Member::Described(std::string waits) {
  if (over_) return;
  if (alone_) {
    context_.Print(Section(Name(context_, context_.rank), waits));
    return End();
  }
  Message message;
  message.set_waits(std::move(waits));
  context_.SendToSupervisor(message);
}

void Member::Fail(std::string reason) {
  if (failure_) return;
  Message message;
  message.set_failure(failure_.emplace(std::move(reason)));
  context_.SendToSupervisor(message);
}

void Member::Finish() {
  finished_ = true;
  Message message;
  message.set_goodbye(true);
  context_.SendToSupervisor(message);
}

void Member::ReportAlone(std::string_view cause) {
  if (over_ || std::exchange(alone_, true)) return;
  ending_ = {};
  // If rank 0 wakes, it is not to blame the ranks that have left.
  Message message;
  message.set_end(true);
  context_.SendToSupervisor(message);
  const std::string me = Name(context_, context_.rank);
  context_.Print(
      absl::StrCat("troupe: ", me, ": ", cause, "\n",
                   failure_ ? absl::StrCat("troupe: ", me, " failed: ", *failure_, "\n") : ""));
  context_.StartDescribing();
}

void Member::End() {
  over_ = true;
  context_.End();
}

}  // namespace troupe
