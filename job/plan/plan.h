// Ways to read a Plan.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "actor/program.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "job/kinds/op.h"
#include "job/plan/plan.pb.h"

namespace troupe {

ActorProgram ProgramOf(const proto::Plan& plan);

inline bool Communicates(proto::Actor::Stream stream) {
  return stream == proto::Actor::COMMUNICATION || stream == proto::Actor::BACKGROUND;
}

// A firing in a plan's order. An actor that fires once a step has micro-batch 0.
struct PlannedFiring {
  int actor = 0;
  int64_t micro_batch = 0;
};
std::vector<PlannedFiring> FiringsOf(const proto::Plan& plan);

// Calls visit(instruction) for each in turn, and for a loop for those of one iteration.
template <typename Visit>
void ForEachInstruction(const google::protobuf::RepeatedPtrField<proto::Instruction>& instructions,
                        const Visit& visit) {
  for (const proto::Instruction& instruction : instructions) {
    if (instruction.has_loop()) {
      ForEachInstruction(instruction.loop().condition(), visit);
      ForEachInstruction(instruction.loop().body(), visit);
    } else {
      visit(instruction);
    }
  }
}

// Calls visit(collective, times in a step) for each of the plan's collectives.
template <typename Visit>
void ForEachCollective(const proto::Plan& plan, Visit visit) {
  for (const proto::Actor& actor : plan.actor()) {
    ForEachInstruction(actor.instruction(), [&](const proto::Instruction& instruction) {
      if (!instruction.has_collective()) return;
      visit(instruction.collective(), actor.per_micro_batch() ? plan.micro_batches() : 1);
    });
  }
}

// All device memory that the plan holds.
int64_t PeakBytes(const proto::Plan& plan);
// 0 for a kernel that uses the shared workspace.
int64_t OwnWorkspaceBytes(const proto::Plan& plan, const proto::KernelCall& kernel);

inline const proto::Part& PartOf(const proto::Plan& plan, const proto::Operand& operand) {
  return plan.part(operand.part());
}
Region RegionOf(const proto::Part& part);
Region RegionOf(const proto::StoredShard& shard);
int64_t BytesOf(const proto::Plan& plan, const proto::Operand& operand);
int64_t BytesOf(const proto::StoredShard& shard);

// As in "all_reduce".
std::string KindName(const proto::Collective& collective);

void WriteOp(const Op& op, proto::KernelCall& kernel);
// No op if the call is empty.
Op ReadOp(const proto::KernelCall& kernel);

}  // namespace troupe
