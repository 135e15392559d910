#include "runtime/observe/describe_rank.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "job/plan/plan.h"

namespace troupe {
namespace {

static_assert(inspect::kCompute == proto::Actor::COMPUTE &&
              inspect::kCommunication == proto::Actor::COMMUNICATION &&
              inspect::kBackground == proto::Actor::BACKGROUND &&
              inspect::kStreamNames.size() == proto::Actor::Stream_ARRAYSIZE);

inspect::Op DescribeCollective(const proto::Plan& plan, const proto::Instruction& instruction) {
  const proto::Collective& collective = instruction.collective();
  std::set<int> peers(collective.send_to().begin(), collective.send_to().end());
  peers.insert(collective.receive_from().begin(), collective.receive_from().end());
  const bool is_exchange = !peers.empty();
  if (!is_exchange) {
    const auto& members = plan.group(collective.group()).rank();
    peers.insert(members.begin(), members.end());
    peers.erase(plan.rank());
  }
  return {.name = instruction.name(),
          .kind = KindName(collective),
          .bytes = collective.bytes(),
          .id = absl::StrCat(collective.id()),
          .peers = {peers.begin(), peers.end()},
          .cause = collective.cause(),
          .gradients = {collective.gradients().begin(), collective.gradients().end()},
          .is_exchange = is_exchange,
          .receivers = {collective.send_to().begin(), collective.send_to().end()}};
}

inspect::Op DescribeOp(const proto::Plan& plan, const proto::Instruction& instruction) {
  if (instruction.has_collective()) return DescribeCollective(plan, instruction);
  inspect::Op op{.name = instruction.name(),
                 .kind = instruction.has_load()   ? "load"
                         : instruction.has_copy() ? "copy"
                                                  : instruction.kernel().kind(),
                 .flops = instruction.kernel().flops()};
  for (const proto::Operand& input : instruction.input()) op.bytes += BytesOf(plan, input);
  for (const proto::Operand& output : instruction.output()) op.bytes += BytesOf(plan, output);
  return op;
}

inspect::Actor DescribeActor(const proto::Plan& plan, const proto::Actor& actor) {
  inspect::Actor described{.name = actor.name(),
                           .stream = actor.stream(),
                           .role = absl::AsciiStrToLower(proto::Actor::Role_Name(actor.role())),
                           .per_micro_batch = actor.per_micro_batch(),
                           .inputs = {actor.input().begin(), actor.input().end()},
                           .outputs = {actor.output().begin(), actor.output().end()}};
  std::set<const proto::Instruction*> outside_loops;
  for (const proto::Instruction& instruction : actor.instruction()) {
    outside_loops.insert(&instruction);
  }
  ForEachInstruction(actor.instruction(), [&](const proto::Instruction& instruction) {
    described.ops.emplace_back(DescribeOp(plan, instruction)).in_loop =
        !outside_loops.contains(&instruction);
  });
  return described;
}

}  // namespace

std::vector<Stream*> StreamsFor(const proto::Plan& plan, const Rank& rank) {
  std::vector<Stream*> streams = rank.streams;
  if (plan.loops_communicate()) {
    streams[proto::Actor::COMMUNICATION] = streams[proto::Actor::COMPUTE];
    streams[proto::Actor::BACKGROUND] = streams[proto::Actor::COMPUTE];
  }
  return streams;
}

inspect::RankTimeline DescribeRank(const proto::Plan& plan, const Rank& rank) {
  inspect::RankTimeline timeline{.rank = rank.index(),
                                 .ranks = rank.host->size(),
                                 .micro_batches = plan.micro_batches(),
                                 .device = rank.device->description(),
                                 .schedule = plan.pipeline().schedule(),
                                 .chunks = std::max(plan.pipeline().chunks(), 1),
                                 .planned_bubble = plan.pipeline().bubble()};
  const std::vector<Stream*> streams = StreamsFor(plan, rank);
  for (size_t stream = 0; stream < timeline.threads.size(); ++stream) {
    timeline.threads[stream] =
        static_cast<int>(std::ranges::find(streams, streams[stream]) - streams.begin());
  }
  for (const proto::Actor& actor : plan.actor()) {
    timeline.actors.push_back(DescribeActor(plan, actor));
  }
  for (const proto::Register& entry : plan.registers()) {
    timeline.registers.push_back(
        {entry.name(), entry.slots(), entry.per_micro_batch(), !entry.buffer().empty()});
  }
  return timeline;
}

}  // namespace troupe
