// The register protocol, as a state machine with no threads or I/O.
//
// Both ends of a register follow one rule. A port uses its slots in rotation. When it is done with
// a slot it tells its peers, and may use that slot again once each of them has answered. From a
// producer the message means "ready", and from a consumer it is the acknowledgement. The only
// difference between the ends is that the producer goes first.
//
// Messages are counted for each slot, so they may arrive in any order.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "actor/program.h"
#include "base/status.h"

namespace troupe {

// An actor's ports are numbered with the inputs first, then the outputs.
struct PortAddress {
  int actor = 0;
  int port = 0;
};

struct SlotMessage {
  PortAddress to;
  int slot = 0;
};

struct PortState {
  int64_t firings_per_slot = 1;
  // The register's consumers for an output, and its producer for an input.
  std::vector<PortAddress> peers;
  // For each slot, the messages that must still arrive before this port may use it.
  std::vector<int> awaited;
  // The slot of the next firing, and the firings that have already used it.
  int slot = 0;
  int64_t firings = 0;

  bool NextFiringTakesSlot() const { return firings == 0; }
  bool NextFiringLeavesSlot() const { return firings + 1 == firings_per_slot; }
};

// One actor's side of the protocol. It learns of the others only through messages.
class ActorState {
 public:
  // The state of each actor before the first step, or what is wrong with the program's wiring.
  static absl::StatusOr<std::vector<ActorState>> Initial(const ActorProgram& program);

  // The first input with no ready slot or output with no free one. With none, the actor can fire.
  std::optional<int> BlockedPort() const {
    for (int index = 0; index < std::ssize(ports_); ++index) {
      if (ports_[index].awaited[ports_[index].slot] > 0) return index;
    }
    return std::nullopt;
  }

  // Accounts for one firing, and calls send(SlotMessage) for each message that follows from it.
  template <typename Send>
  void Fire(Send send) {
    for (PortState& port : ports_) {
      if (++port.firings < port.firings_per_slot) continue;
      const int slot = port.slot;
      port.awaited[slot] = static_cast<int>(port.peers.size());
      port.slot = slot + 1 < std::ssize(port.awaited) ? slot + 1 : 0;
      port.firings = 0;
      for (const PortAddress& peer : port.peers) send(SlotMessage{peer, slot});
    }
  }

  void Receive(const SlotMessage& message) { --ports_[message.to.port].awaited[message.slot]; }

  std::span<const PortState> ports() const { return ports_; }

 private:
  std::vector<PortState> ports_;
};

// What a blocked port waits for, as "a ready slot of register 'batch'".
std::string DescribeBlockedPort(const ActorProgram& program, PortAddress address);

}  // namespace troupe
