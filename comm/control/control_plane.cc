#include "comm/control/control_plane.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "comm/control/switchboard.h"
#include "comm/control/watch.h"
#include "comm/host_collectives.h"
#include "comm/host_name.h"

namespace troupe {
namespace {

using Clock = std::chrono::steady_clock;
using Line = Switchboard::Line;
using Message = proto::ControlMessage;
using std::chrono::ceil;

constexpr size_t kLongestText = size_t{64} << 10U;
constexpr size_t kLinesForStrangers = 64;
constexpr Switchboard::Duration kFlushLimit(500);

// Rank 0 holds a socket for each rank, and the usual limit is 1024.
void AllowMoreDescriptors(rlim_t more) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= limit.rlim_max) return;
  limit.rlim_cur = std::min(limit.rlim_cur + more, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

class SocketControlPlane final : public ControlPlane, private WatchContext {
 public:
  SocketControlPlane(Activity& activity, Settings settings)
      : activity_(activity), settings_(std::move(settings)) {}

  ~SocketControlPlane() override {
    if (!thread_.joinable()) return;
    board_->Post([this] { member_.Finish(); });
    thread_.join();
  }

  // Returns whether the control plane is on.
  absl::StatusOr<bool> Open(Transport& host) {
    rank = host.rank();
    TROUPE_ASSIGN_OR_RETURN(hosts, AllGatherStrings(host, HostName()));
    TROUPE_ASSIGN_OR_RETURN(const auto networks, AllGatherStrings(host, NetworkIdentity()));
    const bool one_network = std::ranges::count(networks, networks[0]) == host.size();
    proto::Invitation invitation;
    TROUPE_RETURN_IF_ERROR(AgreeOn(host, Prepare(one_network, invitation)));
    TROUPE_ASSIGN_OR_RETURN(const auto sent,
                            AllGatherStrings(host, invitation.SerializeAsString()));
    if (!invitation.ParseFromString(sent[0])) return absl::InternalError("a damaged invitation");
    if (invitation.stall_timeout() == 0) return false;
    timeout = Seconds(invitation.stall_timeout());

    // A rank that could not connect knows more than rank 0, which only missed it.
    const absl::Status joined =
        rank == 0 ? Admit() : Join(invitation, networks[rank] == networks[0]);
    TROUPE_RETURN_IF_ERROR(AgreeOn(host, rank == 0 ? absl::OkStatus() : joined));
    TROUPE_RETURN_IF_ERROR(AgreeOn(host, joined));
    if (rank == 0) supervisor_.emplace(static_cast<WatchContext&>(*this));
    thread_ = std::thread([this] { Serve(); });
    return true;
  }

  void Fail(const absl::Status& reason) override {
    board_->Post(
        [this, reason] { member_.Fail(std::string(reason.message().substr(0, kLongestText))); });
    over_.wait(false);
  }

 private:
  absl::Status Prepare(bool one_network, proto::Invitation& invitation) {
    TROUPE_ASSIGN_OR_RETURN(board_,
                            Switchboard::Create({.lines = hosts.size() + kLinesForStrangers}));
    if (rank != 0) return absl::OkStatus();
    invitation.set_stall_timeout(settings_.stall_timeout);
    if (hosts.size() == 1 || settings_.stall_timeout == 0) return absl::OkStatus();

    const std::string& interface = settings_.interface;
    std::vector<std::string> addresses = {std::string(kLoopback)};
    if (!one_network || !interface.empty()) addresses = InterfaceAddresses(interface);
    if (addresses.empty()) {
      return Refusal("rank 0 on ", hosts[0], " has no network interface ",
                     interface.empty() ? "" : absl::StrCat("'", interface, "' "),
                     "that is up and has an address; see --control_interface");
    }
    Address address{addresses[0]};
    if (!interface.empty()) addresses.resize(1);
    if (addresses.size() > 1)
      address.host = absl::StrContains(address.host, ':') ? "::" : "0.0.0.0";
    AllowMoreDescriptors(hosts.size());
    TROUPE_ASSIGN_OR_RETURN(*invitation.mutable_token(), NewToken());
    TROUPE_ASSIGN_OR_RETURN(address, board_->Listen(address, invitation.token()));
    invitation.mutable_host()->Assign(addresses.begin(), addresses.end());
    invitation.set_port(address.port);
    return absl::OkStatus();
  }

  absl::Status Admit() {
    const Clock::time_point end = Clock::now() + 2 * Switchboard::Limits().greeting;
    while (lines_.size() + 1 < hosts.size() && Clock::now() < end) {
      const auto event = board_->Next(ceil<Switchboard::Duration>(end - Clock::now()));
      if (!event) continue;
      Message message;
      if (!event->closed && message.ParseFromString(event->text) && message.join() > 0 &&
          message.join() < hosts.size() && !lines_.contains(message.join())) {
        lines_[message.join()] = event->line;
        ranks_[event->line] = message.join();
      } else {
        board_->Drop(event->line);
      }
    }
    board_->StopListening();
    for (int other = 1; other < hosts.size(); ++other) {
      if (lines_.contains(other)) continue;
      return absl::UnavailableError(
          absl::StrCat("rank ", other, " on ", hosts[other], " did not connect to rank 0 in time"));
    }
    return absl::OkStatus();
  }

  absl::Status Join(const proto::Invitation& invitation, bool beside_rank_zero) {
    // Every host has the same address on a bridge such as docker0, where it means that host.
    const std::vector<std::string> own = InterfaceAddresses("");
    std::vector<Address> addresses;
    for (const std::string& host : invitation.host()) {
      if (!beside_rank_zero && std::ranges::count(own, host) > 0) continue;
      addresses.push_back({host, static_cast<uint16_t>(invitation.port())});
    }
    const absl::StatusOr<Line> line = board_->Dial(addresses, invitation.token());
    if (!line.ok()) {
      return absl::UnavailableError(
          absl::StrCat("rank ", rank, " on ", hosts[rank], " cannot reach rank 0 on ", hosts[0],
                       " at ", absl::StrJoin(invitation.host(), " or "), ", port ",
                       invitation.port(), ": ", line.status().message(),
                       "; choose a network with --control_interface, or do without heartbeats with "
                       "--stall_timeout=0"));
    }
    lines_[0] = *line;
    ranks_[*line] = 0;
    Message message;
    message.set_join(rank);
    SendToSupervisor(message);
    board_->Flush(kFlushLimit);
    return absl::OkStatus();
  }

  void Serve() {
    const Seconds between_beats = std::min(timeout / 8, Seconds(0.5));
    Clock::time_point last_beat = Clock::now();
    while (!member_.over() && !ended_) {
      const Seconds elapsed = Clock::now() - last_beat;
      if (elapsed >= between_beats) {
        last_beat = Clock::now();
        // Time in which this process did not run counts against no one: a scheduler may suspend a
        // whole job, and resume it.
        Tick(std::min(elapsed, 2 * between_beats));
      } else if (const auto event =
                     board_->Next(ceil<Switchboard::Duration>(between_beats - elapsed))) {
        Handle(*event);
      }
    }
    board_->Flush(kFlushLimit);
    if (ended_) settings_.end();
    over_ = true;
    over_.notify_all();
  }

  void Tick(Seconds elapsed) {
    proto::Heartbeat heartbeat;
    heartbeat.set_progress(activity_.progress());
    heartbeat.set_working(activity_.working());
    // Ranks that are threads of one process find their own deadlocks.
    if (const auto seconds = activity_.waiting_seconds(); seconds && hosts.size() > 1) {
      heartbeat.set_waiting_seconds(*seconds);
    }
    member_.Tick(elapsed, heartbeat);
    if (supervisor_) supervisor_->Tick(elapsed);
  }

  void Handle(const Switchboard::Event& event) {
    const auto sender = ranks_.find(event.line);
    if (sender == ranks_.end()) return board_->Drop(event.line);
    if (event.closed) {
      return supervisor_ ? supervisor_->Lose(sender->second, event.text)
                         : member_.LoseSupervisor(event.text);
    }
    Message message;
    if (!message.ParseFromString(event.text)) message.Clear();
    supervisor_ ? supervisor_->Receive(sender->second, message) : member_.Receive(message);
  }

  void SendToMember(int to, const Message& message) override {
    if (to != 0) return board_->Send(lines_[to], message.SerializeAsString());
    board_->Post([this, message] { member_.Receive(message); });
  }

  void SendToSupervisor(const Message& message) override {
    if (rank != 0) return board_->Send(lines_[0], message.SerializeAsString());
    board_->Post([this, message] { supervisor_->Receive(0, message); });
  }

  // Describing may write to a disk that hangs, and the heartbeats must go on.
  void StartDescribing() override {
    if (std::exchange(describing_, true)) return;
    describer_ = std::jthread([this] {
      board_->Post([this, waits = activity_.Describe().substr(0, kLongestText)] {
        describing_ = false;
        member_.Described(waits);
      });
    });
  }

  void Print(std::string_view lines) override { settings_.print(lines); }
  void End() override { ended_ = true; }

  Activity& activity_;
  const Settings settings_;
  std::unique_ptr<Switchboard> board_;
  std::map<int, Line> lines_;  // By rank.
  std::map<Line, int> ranks_;
  Member member_{*this};
  std::optional<Supervisor> supervisor_;
  bool describing_ = false;
  bool ended_ = false;
  std::atomic<bool> over_ = false;
  std::jthread describer_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ControlPlane>> ControlPlane::Start(Transport& host,
                                                                  Activity& activity,
                                                                  Settings settings) {
  auto plane = std::make_unique<SocketControlPlane>(activity, std::move(settings));
  TROUPE_ASSIGN_OR_RETURN(const bool on, plane->Open(host));
  if (!on) return nullptr;
  return plane;
}

}  // namespace troupe
