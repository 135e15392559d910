#include "runtime/arena.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/byte_size.h"
#include "comm/host_collectives.h"
#include "job/report/memory_advice.h"

namespace troupe {
namespace {

absl::Status CheckFit(const Rank& rank, const proto::Plan& plan,
                      const std::vector<std::string>& needs) {
  int64_t together = 0;
  for (const int sharer : rank.sharers) {
    if (int64_t bytes = 0; absl::SimpleAtoi(needs[sharer], &bytes)) {
      together += std::min(bytes, INT64_MAX - together);
    }
  }
  TROUPE_ASSIGN_OR_RETURN(const int64_t available, rank.device->AvailableBytes());
  if (together <= available) return absl::OkStatus();
  return Refusal("the plan does not fit: rank ", rank.index(),
                 rank.sharers.size() > 1 ? " and the ranks that share its memory need " : " needs ",
                 FormatBytes(together), ", and ", FormatBytes(available), " is available. ",
                 MemoryAdvice(plan.memory()));
}

}  // namespace

absl::StatusOr<Arena> Arena::Allocate(Rank& rank, std::span<const proto::Plan> plans) {
  Arena arena;
  proto::Memory& sizes = arena.sizes_;
  for (const proto::Plan& plan : plans) {
    sizes.set_state_bytes(std::max(sizes.state_bytes(), plan.memory().state_bytes()));
    sizes.set_transient_bytes(std::max(sizes.transient_bytes(), plan.memory().transient_bytes()));
  }
  sizes.set_workspace_bytes(plans[0].memory().workspace_bytes());
  TROUPE_RETURN_IF_ERROR(arena.Reserve(rank, plans[0]));
  return arena;
}

absl::StatusOr<Arena> Arena::AllocateAround(Rank& rank, const proto::Plan& plan,
                                            std::vector<std::byte*> state) {
  Arena arena = Over(std::move(state));
  arena.sizes_.set_transient_bytes(plan.memory().transient_bytes());
  arena.sizes_.set_workspace_bytes(plan.memory().workspace_bytes());
  TROUPE_RETURN_IF_ERROR(arena.Reserve(rank, plan));
  return arena;
}

Arena Arena::Over(std::vector<std::byte*> state) {
  Arena arena;
  arena.borrowed_state_ = std::move(state);
  return arena;
}

absl::Status Arena::Reserve(Rank& rank, const proto::Plan& plan) {
  const int64_t bytes = sizes_.state_bytes() + sizes_.transient_bytes() + sizes_.workspace_bytes();
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> needs,
                          AllGatherStrings(*rank.host, absl::StrCat(bytes)));
  TROUPE_RETURN_IF_ERROR(AgreeOn(*rank.host, CheckFit(rank, plan, needs)));
  absl::StatusOr<Buffer> memory = rank.device->Allocate(bytes);
  TROUPE_RETURN_IF_ERROR(AgreeOn(*rank.host, memory.status()));
  memory_ = *std::move(memory);
  return absl::OkStatus();
}

std::byte* Arena::AddressOf(const proto::Plan& plan, const proto::Operand& operand) const {
  const proto::PlannedBuffer& buffer = plan.buffer(operand.buffer());
  if (buffer.space() == proto::PlannedBuffer::STATE && !borrowed_state_.empty()) {
    return borrowed_state_[operand.buffer()] + operand.offset();
  }
  const int64_t space = buffer.space() == proto::PlannedBuffer::STATE ? 0 : sizes_.state_bytes();
  return memory_.get() + space + buffer.offset() + operand.offset();
}

std::span<std::byte> Arena::workspace() const {
  return {memory_.get() + sizes_.state_bytes() + sizes_.transient_bytes(),
          static_cast<size_t>(sizes_.workspace_bytes())};
}

}  // namespace troupe
