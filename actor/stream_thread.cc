#include "actor/stream_thread.h"

#include <algorithm>
#include <optional>

namespace troupe {

absl::Status StreamThread::Prepare() {
  size_t mailbox_capacity = 0;
  for (int actor = 0; actor < std::ssize(shared_.states); ++actor) {
    if (!Owns(actor)) continue;
    Stream& stream = *shared_.streams[actor];
    if (!step_ends_.contains(&stream)) {
      TROUPE_RETURN_IF_ERROR(Annotate(stream.Bind(), name_));
      for (std::unique_ptr<Event>& event : step_ends_[&stream]) {
        TROUPE_ASSIGN_OR_RETURN(event, stream.NewEvent());
      }
    }
    TROUPE_RETURN_IF_ERROR(PreparePorts(actor, mailbox_capacity));
  }
  mailbox_.Reserve(mailbox_capacity);

  std::vector<int64_t> counts(shared_.states.size());
  for (const int actor : shared_.program.order) {
    if (Owns(actor)) firings_.push_back({.actor = actor, .index = counts[actor]++});
  }
  return absl::OkStatus();
}

absl::Status StreamThread::PreparePorts(int actor, size_t& mailbox_capacity) {
  Stream* const stream = shared_.streams[actor];
  for (const PortState& port : shared_.states[actor].ports()) {
    const auto distant_peers = std::ranges::count_if(
        port.peers, [&](PortAddress peer) { return shared_.streams[peer.actor] != stream; });
    const size_t slots = port.awaited.size();
    // A peer has at most one message in flight for each slot.
    mailbox_capacity += distant_peers * slots;
    auto& events = shared_.events[actor].emplace_back(distant_peers > 0 ? slots : 0);
    for (std::unique_ptr<Event>& event : events) {
      TROUPE_ASSIGN_OR_RETURN(event, stream->NewEvent());
    }
  }
  return absl::OkStatus();
}

template <typename Done>
bool StreamThread::ReceiveUntil(Done done) {
  while (!shared_.stopping) {
    if (done()) return true;
    for (const SlotMessage& message : mailbox_.Take()) {
      shared_.states[message.to.actor].Receive(message);
    }
  }
  return false;
}

absl::Status StreamThread::RunStep(int64_t step) {
  if (!ReceiveUntil([&] { return step < shared_.admitted_steps; })) return absl::CancelledError();
  for (Firing& firing : firings_) {
    const auto can_fire = [&] {
      const std::optional<int> port = shared_.states[firing.actor].BlockedPort();
      activity_.store({firing.actor, port.value_or(kNone)}, std::memory_order_relaxed);
      return !port.has_value();
    };
    if (!ReceiveUntil(can_fire)) return absl::CancelledError();
    firing.step = step;
    if (const absl::Status status = Fire(firing); !status.ok()) {
      return Annotate(status,
                      absl::StrCat("actor '", shared_.program.actors[firing.actor].name, "'"));
    }
  }
  for (const auto& [stream, ends] : step_ends_)
    TROUPE_RETURN_IF_ERROR(Annotate(stream->Record(*ends[step % kStepsAhead]), name_));
  activity_.store({kNone, kNone}, std::memory_order_relaxed);
  queued_steps_.store(step + 1, std::memory_order_relaxed);
  return absl::OkStatus();
}

absl::Status StreamThread::Fire(const Firing& firing) {
  TROUPE_RETURN_IF_ERROR(WaitForPeers(firing.actor));
  TROUPE_RETURN_IF_ERROR(shared_.fire(firing));
  TROUPE_RETURN_IF_ERROR(RecordForPeers(firing.actor));
  shared_.states[firing.actor].Fire([&](const SlotMessage& message) {
    if (Owns(message.to.actor)) {
      shared_.states[message.to.actor].Receive(message);
    } else {
      shared_.owners[message.to.actor]->mailbox_.Post(message);
    }
  });
  return absl::OkStatus();
}

// The stream waits when the slot is needed and not when its message arrives, which would hold back
// the unrelated firings in between.
absl::Status StreamThread::WaitForPeers(int actor) {
  const std::span<const PortState> ports = shared_.states[actor].ports();
  for (size_t index = 0; index < ports.size(); ++index) {
    const PortState& port = ports[index];
    if (shared_.events[actor][index].empty() || !port.NextFiringTakesSlot()) continue;
    for (const PortAddress peer : port.peers) {
      if (shared_.streams[peer.actor] == shared_.streams[actor]) continue;
      TROUPE_RETURN_IF_ERROR(
          shared_.streams[actor]->Wait(*shared_.events[peer.actor][peer.port][port.slot]));
    }
  }
  return absl::OkStatus();
}

absl::Status StreamThread::RecordForPeers(int actor) {
  const std::span<const PortState> ports = shared_.states[actor].ports();
  for (size_t index = 0; index < ports.size(); ++index) {
    const auto& events = shared_.events[actor][index];
    if (events.empty() || !ports[index].NextFiringLeavesSlot()) continue;
    TROUPE_RETURN_IF_ERROR(shared_.streams[actor]->Record(*events[ports[index].slot]));
  }
  return absl::OkStatus();
}

absl::Status StreamThread::AwaitDevice(int64_t step) {
  awaited_step_.store(step, std::memory_order_relaxed);
  absl::Status status;
  for (const auto& [stream, ends] : step_ends_)
    status.Update(ends[step % kStepsAhead]->Synchronize());
  awaited_step_.store(kNone, std::memory_order_relaxed);
  return Annotate(status, name_);
}

std::string StreamThread::Describe() const {
  const PortAddress activity = activity_.load(std::memory_order_relaxed);
  std::string text = absl::StrCat(name_, ", with ", queued_steps_.load(std::memory_order_relaxed),
                                  " steps queued: ");
  if (activity.actor == kNone) {
    absl::StrAppend(&text, "waits for the next step to be admitted");
  } else {
    absl::StrAppend(&text, "actor '", shared_.program.actors[activity.actor].name, "' ",
                    activity.port == kNone
                        ? "is firing"
                        : "waits for " + DescribeBlockedPort(shared_.program, activity));
  }
  if (const int64_t step = awaited_step_.load(std::memory_order_relaxed); step != kNone) {
    absl::StrAppend(&text, "; its device has yet to finish ", step + 1, " steps");
  }
  return text;
}

}  // namespace troupe
