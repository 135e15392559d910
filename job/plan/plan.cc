#include "job/plan/plan.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "job/ops/serialize.h"

namespace troupe {

ActorProgram ProgramOf(const proto::Plan& plan) {
  ActorProgram program{.order = {plan.order().begin(), plan.order().end()}};
  for (const proto::Register& entry : plan.registers()) {
    program.registers.push_back({entry.name(), entry.slots()});
  }
  for (const proto::Actor& actor : plan.actor()) {
    const auto port = [&](int index) {
      const bool holds = actor.per_micro_batch() && !plan.registers(index).per_micro_batch();
      return Port{index, holds ? plan.micro_batches() : 1};
    };
    ActorSpec& spec = program.actors.emplace_back(actor.name(), actor.stream());
    for (const int input : actor.input()) spec.inputs.push_back(port(input));
    for (const int output : actor.output()) spec.outputs.push_back(port(output));
  }
  return program;
}

std::vector<PlannedFiring> FiringsOf(const proto::Plan& plan) {
  std::vector<int64_t> fired(plan.actor_size());
  std::vector<PlannedFiring> firings;
  firings.reserve(plan.order_size());
  for (const int actor : plan.order()) firings.push_back({actor, fired[actor]++});
  return firings;
}

int64_t PeakBytes(const proto::Plan& plan) {
  const proto::Memory& memory = plan.memory();
  return memory.state_bytes() + memory.transient_bytes() + memory.workspace_bytes();
}

int64_t OwnWorkspaceBytes(const proto::Plan& plan, const proto::KernelCall& kernel) {
  return kernel.has_workspace() ? plan.buffer(kernel.workspace()).bytes() : 0;
}

Region RegionOf(const proto::Part& part) {
  return {{part.start().begin(), part.start().end()}, {part.shape().begin(), part.shape().end()}};
}

Region RegionOf(const proto::StoredShard& shard) {
  return {{shard.start().begin(), shard.start().end()},
          {shard.shape().begin(), shard.shape().end()}};
}

int64_t BytesOf(const proto::Plan& plan, const proto::Operand& operand) {
  const proto::Part& part = PartOf(plan, operand);
  return ElementCount(part.shape()) * SizeOf(static_cast<DType>(part.dtype()));
}

int64_t BytesOf(const proto::StoredShard& shard) {
  return ElementCount(shard.shape()) * SizeOf(static_cast<DType>(shard.dtype()));
}

std::string KindName(const proto::Collective& collective) {
  return absl::AsciiStrToLower(proto::Collective::Kind_Name(collective.kind()));
}

void WriteOp(const Op& op, proto::KernelCall& kernel) {
  kernel.set_kind(op.name());
  if (std::string bytes = EncodeAttributes(op); !bytes.empty())
    kernel.set_attributes(std::move(bytes));
}

Op ReadOp(const proto::KernelCall& kernel) { return DecodeOp(kernel.kind(), kernel.attributes()); }

}  // namespace troupe
