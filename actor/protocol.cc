#include "actor/protocol.h"

namespace troupe {
namespace {

bool IsInput(const ActorSpec& actor, int port) { return port < std::ssize(actor.inputs); }

const Port& PortOf(const ActorSpec& actor, int port) {
  return IsInput(actor, port) ? actor.inputs[port] : actor.outputs[port - actor.inputs.size()];
}

int PortCount(const ActorSpec& actor) {
  return static_cast<int>(actor.inputs.size() + actor.outputs.size());
}

struct RegisterEnds {
  std::vector<PortAddress> producers;
  std::vector<PortAddress> consumers;
};

absl::StatusOr<std::vector<RegisterEnds>> FindEnds(const ActorProgram& program) {
  std::vector<RegisterEnds> ends(program.registers.size());
  for (int actor = 0; actor < std::ssize(program.actors); ++actor) {
    const ActorSpec& spec = program.actors[actor];
    for (int port = 0; port < PortCount(spec); ++port) {
      const auto [index, firings_per_slot] = PortOf(spec, port);
      if (index < 0 || index >= std::ssize(ends)) {
        return Refusal("actor '", spec.name, "' uses register ", index, ", but there are ",
                       ends.size(), " registers");
      }
      if (firings_per_slot < 1) {
        return Refusal("actor '", spec.name, "' holds a slot of register '",
                       program.registers[index].name, "' for ", firings_per_slot, " firings");
      }
      (IsInput(spec, port) ? ends[index].consumers : ends[index].producers)
          .push_back({actor, port});
    }
  }
  return ends;
}

absl::Status CheckRegister(const ActorProgram& program, const RegisterSpec& spec,
                           std::span<const PortAddress> producers) {
  if (spec.slots < 1) return Refusal("register '", spec.name, "' has ", spec.slots, " slots");
  if (producers.empty()) return Refusal("register '", spec.name, "' has no producer");
  if (producers.size() > 1) {
    return Refusal("register '", spec.name, "' is produced by both '",
                   program.actors[producers[0].actor].name, "' and '",
                   program.actors[producers[1].actor].name, "'");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<ActorState>> ActorState::Initial(const ActorProgram& program) {
  TROUPE_ASSIGN_OR_RETURN(const std::vector<RegisterEnds> ends, FindEnds(program));
  for (size_t index = 0; index < ends.size(); ++index) {
    TROUPE_RETURN_IF_ERROR(CheckRegister(program, program.registers[index], ends[index].producers));
  }
  std::vector<ActorState> states(program.actors.size());
  for (size_t actor = 0; actor < states.size(); ++actor) {
    const ActorSpec& spec = program.actors[actor];
    for (int port = 0; port < PortCount(spec); ++port) {
      const auto [index, firings_per_slot] = PortOf(spec, port);
      const bool input = IsInput(spec, port);
      states[actor].ports_.push_back({
          .firings_per_slot = firings_per_slot,
          .peers = input ? ends[index].producers : ends[index].consumers,
          .awaited = std::vector<int>(program.registers[index].slots, input ? 1 : 0),
      });
    }
  }
  return states;
}

std::string DescribeBlockedPort(const ActorProgram& program, PortAddress address) {
  const ActorSpec& actor = program.actors[address.actor];
  return absl::StrCat("a ", IsInput(actor, address.port) ? "ready" : "free", " slot of register '",
                      program.registers[PortOf(actor, address.port).register_index].name, "'");
}

}  // namespace troupe
