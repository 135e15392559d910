#include "job/report/simulate.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>

#include "actor/protocol.h"
#include "job/plan/plan.h"

namespace troupe {
namespace {

double SecondsOf(const proto::Plan& plan, const proto::Instruction& instruction,
                 const Hardware& hardware) {
  if (instruction.has_elided_seconds()) return instruction.elided_seconds();
  if (!instruction.has_collective()) {
    double bytes = 0;
    for (const proto::Operand& input : instruction.input())
      bytes += static_cast<double>(BytesOf(plan, input));
    for (const proto::Operand& output : instruction.output())
      bytes += static_cast<double>(BytesOf(plan, output));
    return hardware.KernelSeconds(instruction.kernel().kind(), instruction.kernel().flops(), bytes);
  }
  const proto::Collective& collective = instruction.collective();
  const auto is_remote = [&](int peer) {
    return peer / hardware.ranks_per_host != plan.rank() / hardware.ranks_per_host;
  };
  if (!collective.count().empty()) {
    const auto& group = plan.group(collective.group()).rank();
    return hardware.CollectiveSeconds(static_cast<double>(collective.sent_bytes()), group.size(),
                                      group.size() - std::ranges::count_if(group, is_remote));
  }
  const bool remote = std::ranges::any_of(collective.send_to(), is_remote) ||
                      std::ranges::any_of(collective.receive_from(), is_remote);
  // Links carry both directions at once.
  const int64_t received = collective.kind() == proto::Collective::SEND_RECEIVE
                               ? collective.bytes() - collective.sent_bytes()
                               : 0;
  return hardware.CollectiveSeconds(
      static_cast<double>(std::max(collective.sent_bytes(), received)), 2, remote ? 1 : 2);
}

// Every message must have its other end. A rank whose plan is not here is taken to do as one that
// is, so for such a peer it is enough that some plan has an end of that direction.
absl::Status CheckMessages(std::span<const proto::Plan> plans) {
  struct Exchange {
    std::string cause;
    std::set<std::pair<int, int>> sends;  // From and to.
    std::set<std::pair<int, int>> receives;
  };
  std::map<int64_t, Exchange> exchanges;
  std::set<int> present;
  for (const proto::Plan& plan : plans) {
    present.insert(plan.rank());
    ForEachCollective(plan, [&](const proto::Collective& collective, int64_t /*times*/) {
      if (!collective.count().empty()) return;
      Exchange& exchange = exchanges[collective.id()];
      exchange.cause = collective.cause();
      for (const int peer : collective.send_to()) exchange.sends.emplace(plan.rank(), peer);
      for (const int peer : collective.receive_from()) exchange.receives.emplace(peer, plan.rank());
    });
  }
  for (const auto& [id, exchange] : exchanges) {
    for (const auto& [from, to] : exchange.sends) {
      if (present.contains(to) ? exchange.receives.contains({from, to})
                               : !exchange.receives.empty())
        continue;
      return Refusal("the plan could stall: rank ", from, " sends to rank ", to,
                     ", which has no receive for it (", exchange.cause, ")");
    }
    for (const auto& [from, to] : exchange.receives) {
      if (present.contains(from) ? exchange.sends.contains({from, to}) : !exchange.sends.empty())
        continue;
      return Refusal("the plan could stall: rank ", to, " receives from rank ", from,
                     ", which has no send for it (", exchange.cause, ")");
    }
  }
  return absl::OkStatus();
}

// Work up to and including one collective, or up to the actor's end.
struct Leg {
  double before = 0;
  const proto::Collective* collective = nullptr;
  double during = 0;
};

struct Lane {
  std::vector<PlannedFiring> firings;
  size_t firing = 0;
  std::optional<size_t> leg;  // Set while a firing is under way.
  bool arrived = false;       // At the leg's collective.
  double clock = 0;
};

struct SimulatedRank {
  ActorProgram program;
  std::vector<ActorState> actors;
  std::vector<std::vector<Leg>> legs;
  // When the last message came, by actor, port and slot.
  std::vector<std::vector<std::vector<double>>> arrivals;
  std::array<Lane, proto::Actor::Stream_ARRAYSIZE> lanes;
};

class Simulation {
 public:
  absl::Status Add(const proto::Plan& plan, const Hardware& hardware, bool overlaps) {
    SimulatedRank& rank = ranks_.emplace_back(ProgramOf(plan));
    TROUPE_ASSIGN_OR_RETURN(rank.actors, ActorState::Initial(rank.program));
    double& busy = result_.compute_seconds.emplace_back();
    for (int index = 0; index < plan.actor_size(); ++index) {
      const proto::Actor& actor = plan.actor(index);
      std::vector<Leg>& legs = rank.legs.emplace_back(1);
      legs[0].before = hardware.actor_seconds;
      const auto times = static_cast<double>(actor.per_micro_batch() ? plan.micro_batches() : 1);
      busy += times * hardware.actor_seconds;
      ForEachInstruction(actor.instruction(), [&](const proto::Instruction& instruction) {
        // Inputs are taken to arrive in time.
        if (actor.stream() == proto::Actor::LOADER || actor.stream() == proto::Actor::UPLOAD)
          return;
        const double seconds = SecondsOf(plan, instruction, hardware);
        if (!instruction.has_collective()) {
          legs.back().before += seconds;
          busy += times * seconds;
          return;
        }
        legs.back() = {legs.back().before, &instruction.collective(), seconds};
        legs.emplace_back();
        ++members_[instruction.collective().id()];
      });
      auto& ports = rank.arrivals.emplace_back();
      for (const PortState& port : rank.actors[index].ports())
        ports.emplace_back(port.awaited.size());
    }
    for (const PlannedFiring& firing : FiringsOf(plan)) {
      const proto::Actor::Stream stream = plan.actor(firing.actor).stream();
      const bool merged = Communicates(stream) && (!overlaps || plan.loops_communicate());
      rank.lanes[merged ? proto::Actor::COMPUTE : stream].firings.push_back(firing);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<SimulatedStep> Run(std::span<const proto::Plan> plans) && {
    for (bool progressed = true; progressed;) {
      progressed = false;
      for (SimulatedRank& rank : ranks_) {
        for (Lane& lane : rank.lanes) {
          while (Advance(rank, lane)) progressed = true;
        }
      }
    }
    std::string stalls;
    for (size_t index = 0; index < ranks_.size(); ++index) {
      for (const Lane& lane : ranks_[index].lanes) {
        result_.seconds = std::max(result_.seconds, lane.clock);
        if (lane.firing == lane.firings.size()) continue;
        absl::StrAppend(&stalls, "\n  rank ", plans[index].rank(), ": ",
                        DescribeWait(ranks_[index], lane));
      }
    }
    if (!stalls.empty()) return Refusal("the plan could stall:", stalls);
    return std::move(result_);
  }

 private:
  struct Meeting {
    int arrived = 0;
    int left = 0;
    double time = 0;
  };

  // Takes one step of the lane, unless it must wait.
  bool Advance(SimulatedRank& rank, Lane& lane) {
    if (lane.firing == lane.firings.size()) return false;
    const auto [actor, micro_batch] = lane.firings[lane.firing];
    ActorState& state = rank.actors[actor];
    if (!lane.leg) {
      if (state.BlockedPort()) return false;
      for (size_t port = 0; port < state.ports().size(); ++port) {
        lane.clock = std::max(lane.clock, rank.arrivals[actor][port][state.ports()[port].slot]);
      }
      lane.leg = 0;
    }
    const Leg& leg = rank.legs[actor][*lane.leg];
    if (leg.collective != nullptr) return Meet(lane, leg, micro_batch);
    lane.clock += leg.before;
    state.Fire([&](const SlotMessage& message) {
      rank.actors[message.to.actor].Receive(message);
      double& arrival = rank.arrivals[message.to.actor][message.to.port][message.slot];
      arrival = std::max(arrival, lane.clock);
    });
    lane.leg.reset();
    ++lane.firing;
    return true;
  }

  bool Meet(Lane& lane, const Leg& leg, int64_t micro_batch) {
    const std::pair key(leg.collective->id(), micro_batch);
    Meeting& meeting = meetings_[key];
    if (!lane.arrived) {
      lane.arrived = true;
      ++meeting.arrived;
      meeting.time = std::max(meeting.time, lane.clock + leg.before);
      return true;
    }
    if (meeting.arrived < members_[key.first]) return false;
    lane.clock = meeting.time + leg.during;
    lane.arrived = false;
    lane.leg = *lane.leg + 1;
    if (++meeting.left == meeting.arrived) meetings_.erase(key);
    return true;
  }

  static std::string DescribeWait(const SimulatedRank& rank, const Lane& lane) {
    const int actor = lane.firings[lane.firing].actor;
    const std::optional<int> port = rank.actors[actor].BlockedPort();
    return absl::StrCat("actor '", rank.program.actors[actor].name, "' waits for ",
                        port ? DescribeBlockedPort(rank.program, {actor, *port}) : "other ranks");
  }

  std::vector<SimulatedRank> ranks_;
  std::unordered_map<int64_t, int> members_;  // By collective.
  std::map<std::pair<int64_t, int64_t>, Meeting> meetings_;
  SimulatedStep result_;
};

}  // namespace

absl::StatusOr<SimulatedStep> Simulate(std::span<const proto::Plan> plans, const Hardware& hardware,
                                       bool overlaps) {
  TROUPE_RETURN_IF_ERROR(CheckMessages(plans));
  Simulation simulation;
  for (const proto::Plan& plan : plans)
    TROUPE_RETURN_IF_ERROR(simulation.Add(plan, hardware, overlaps));
  return std::move(simulation).Run(plans);
}

void Summarize(const Hardware& hardware, proto::Plan& plan) {
  for (proto::Actor& actor : *plan.mutable_actor()) {
    google::protobuf::RepeatedPtrField<proto::Instruction> kept;
    ForEachInstruction(actor.instruction(), [&](const proto::Instruction& instruction) {
      if (instruction.has_collective()) {
        *kept.Add() = instruction;
        return;
      }
      proto::Instruction& run =
          kept.empty() || kept.rbegin()->has_collective() ? *kept.Add() : *kept.rbegin();
      run.set_elided_seconds(run.elided_seconds() + SecondsOf(plan, instruction, hardware));
    });
    actor.mutable_instruction()->Swap(&kept);
  }
  // Clearing a list would keep its elements for reuse.
  google::protobuf::RepeatedPtrField<proto::PlannedBuffer>().Swap(plan.mutable_buffer());
}

}  // namespace troupe
