#include "actor/dry_run.h"

#include <cstdint>
#include <optional>
#include <vector>

#include "actor/protocol.h"

namespace troupe {
namespace {

absl::StatusOr<std::vector<int64_t>> CountFirings(const ActorProgram& program) {
  std::vector<int64_t> firings(program.actors.size());
  for (const int actor : program.order) {
    if (actor < 0 || actor >= std::ssize(firings)) {
      return Refusal("the order names actor ", actor, ", but there are ", firings.size(),
                     " actors");
    }
    ++firings[actor];
  }
  return firings;
}

absl::StatusOr<int64_t> SlotsPerStep(const ActorProgram& program, const ActorSpec& actor,
                                     int64_t firings, const Port& port) {
  if (firings % port.firings_per_slot != 0) {
    return Refusal("actor '", actor.name, "' fires ", firings,
                   " times a step, but holds each slot of register '",
                   program.registers[port.register_index].name, "' for ", port.firings_per_slot,
                   " firings");
  }
  return firings / port.firings_per_slot;
}

// In one step, each consumer of a register must use exactly the slots that its producer fills.
absl::Status CheckRates(const ActorProgram& program) {
  TROUPE_ASSIGN_OR_RETURN(const std::vector<int64_t> firings, CountFirings(program));
  std::vector<int64_t> filled(program.registers.size());
  for (size_t index = 0; index < firings.size(); ++index) {
    const ActorSpec& actor = program.actors[index];
    for (const Port& port : actor.outputs) {
      TROUPE_ASSIGN_OR_RETURN(filled[port.register_index],
                              SlotsPerStep(program, actor, firings[index], port));
    }
  }
  for (size_t index = 0; index < firings.size(); ++index) {
    const ActorSpec& actor = program.actors[index];
    for (const Port& port : actor.inputs) {
      TROUPE_ASSIGN_OR_RETURN(const int64_t used,
                              SlotsPerStep(program, actor, firings[index], port));
      if (used != filled[port.register_index]) {
        return Refusal("actor '", actor.name, "' reads ", used, " slots of register '",
                       program.registers[port.register_index].name,
                       "' a step, but its producer fills ", filled[port.register_index]);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status DryRun(const ActorProgram& program) {
  TROUPE_ASSIGN_OR_RETURN(std::vector<ActorState> states, ActorState::Initial(program));
  TROUPE_RETURN_IF_ERROR(CheckRates(program));
  // One step stands for all. With balanced rates it leaves every slot free, as it found them.
  for (size_t place = 0; place < program.order.size(); ++place) {
    const int actor = program.order[place];
    if (const std::optional<int> port = states[actor].BlockedPort()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "actor '", program.actors[actor].name, "' cannot fire at place ", place,
          " of the order: it waits for ", DescribeBlockedPort(program, {actor, *port})));
    }
    states[actor].Fire([&](const SlotMessage& sent) { states[sent.to.actor].Receive(sent); });
  }
  return absl::OkStatus();
}

}  // namespace troupe
