#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "actor/firing.h"
#include "actor/mailbox.h"
#include "actor/program.h"
#include "actor/protocol.h"
#include "base/status.h"
#include "base/stream.h"

namespace troupe {

class StreamThread;

// What the threads of one runner share. The vectors have an entry for each actor.
struct RunnerState {
  ActorProgram program;
  std::function<absl::Status(const Firing&)> fire;
  std::vector<StreamThread*> owners;
  std::vector<Stream*> streams;
  // Only an actor's owner touches its state.
  std::vector<ActorState> states;
  // By actor, port and slot: the point where the port last left the slot. Only ports with a peer
  // on another stream have any. The protocol keeps a record and the waits for it apart, because
  // the port cannot use the slot again until each peer has waited, fired and answered.
  std::vector<std::vector<std::vector<std::unique_ptr<Event>>>> events;

  std::atomic<int64_t> admitted_steps = 0;
  std::atomic<bool> stopping = false;
};

// The work of the thread that serves one stream, and any guest of it.
class StreamThread {
 public:
  // How many steps may be in flight on the device.
  static constexpr int kStepsAhead = 2;

  // `name` is as "stream 0".
  StreamThread(RunnerState& shared, std::string name) : shared_(shared), name_(std::move(name)) {}

  // Binds the calling thread and allocates all that steps need. Every thread of the runner must
  // have done so before any runs a step.
  absl::Status Prepare();
  // Waits for the step to be admitted, then queues this stream's part of it. Returns kCancelled
  // once the runner is stopping.
  absl::Status RunStep(int64_t step);

  // The rest may be called from any thread.

  // Has the thread look again at the runner's admitted_steps and stopping.
  void Wake() { mailbox_.Wake(); }
  // Blocks until the device has done a step for which RunStep has returned.
  absl::Status AwaitDevice(int64_t step);
  std::string Describe() const;

 private:
  static constexpr int kNone = -1;

  absl::Status PreparePorts(int actor, size_t& mailbox_capacity);
  // Takes in messages until `done` holds. False if the runner stops first.
  template <typename Done>
  bool ReceiveUntil(Done done);
  absl::Status Fire(const Firing& firing);
  absl::Status WaitForPeers(int actor);
  absl::Status RecordForPeers(int actor);
  bool Owns(int actor) const { return shared_.owners[actor] == this; }

  RunnerState& shared_;
  const std::string name_;
  Mailbox mailbox_;
  // This stream's part of the order.
  std::vector<Firing> firings_;
  std::map<Stream*, std::array<std::unique_ptr<Event>, kStepsAhead>> step_ends_;

  // For Describe. The actor is kNone between steps, and the port while the actor fires.
  std::atomic<PortAddress> activity_ = PortAddress{kNone, kNone};
  std::atomic<int64_t> queued_steps_ = 0;
  std::atomic<int64_t> awaited_step_ = kNone;
};

}  // namespace troupe
