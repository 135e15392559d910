// The control plane's decisions, as two state machines with no thread, socket or clock. Every rank
// has a Member, and rank 0 also has the Supervisor that all of them talk to.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/control/control.pb.h"

namespace troupe {

using Seconds = std::chrono::duration<double>;

// What the state machines know of the run, and do to it. No call comes back into them.
class WatchContext {
 public:
  virtual ~WatchContext() = default;

  virtual void SendToMember(int rank, const proto::ControlMessage& message) = 0;
  virtual void SendToSupervisor(const proto::ControlMessage& message) = 0;
  // Leads to a call of Member::Described, unless the rank is stuck even for that.
  virtual void StartDescribing() = 0;
  virtual void Print(std::string_view lines) = 0;
  // The run has failed: this process is to end.
  virtual void End() = 0;

  int rank = 0;
  std::vector<std::string> hosts;  // By rank.
  Seconds timeout{};
};

// Ends the run when a rank fails, vanishes or falls silent, or when all wait for each other. Ranks
// that are alive and busy may take any time: they get a note, and never an alarm.
class Supervisor {
 public:
  // The first note comes after this many timeouts without progress, and each wait is then doubled.
  static constexpr int kTimeoutsBeforeNote = 10;

  explicit Supervisor(WatchContext& context) : context_(context), peers_(context.hosts.size()) {}

  void Receive(int rank, const proto::ControlMessage& message);
  void Lose(int rank, std::string_view why);
  void Tick(Seconds elapsed);

 private:
  struct Peer {
    proto::Heartbeat heartbeat;
    Seconds silence{};
    bool lost = false;
    bool finished = false;
    std::optional<std::string> waits;
  };
  enum class State : uint8_t { kWatching, kNoting, kEnding, kOver };

  void CheckSilence();
  void CheckProgress();
  void Alarm(std::string_view cause);
  void AskForWaits(State state);
  void ReportIfReady();
  void End();
  void Broadcast(const proto::ControlMessage& message);

  WatchContext& context_;
  std::vector<Peer> peers_;
  State state_ = State::kWatching;
  Seconds since_asking_{};
  Seconds since_progress_{};
  Seconds all_waiting_{};  // Without progress.
  Seconds noted_{};        // What since_progress_ was at the last note.
};

// Sends heartbeats and answers the supervisor. Without one, it reports for itself.
class Member {
 public:
  explicit Member(WatchContext& context) : context_(context) {}

  void Receive(const proto::ControlMessage& message);
  void LoseSupervisor(std::string_view why);
  void Tick(Seconds elapsed, const proto::Heartbeat& heartbeat);
  void Described(std::string waits);
  void Fail(std::string reason);
  // The rank stays under watch until all have finished, and over() says so.
  void Finish();

  bool over() const { return over_; }

 private:
  void ReportAlone(std::string_view cause);
  void End();

  WatchContext& context_;
  Seconds silence_{};
  std::optional<std::string> failure_;
  bool finished_ = false;
  bool alone_ = false;
  Seconds ending_{};  // Since it failed or was left alone.
  bool over_ = false;
};

}  // namespace troupe
