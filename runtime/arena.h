#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/rank.h"

namespace troupe {

// A rank's one allocation on its device. The plans of a job share it: they run one at a time, and
// keep their variables at the same offsets.
class Arena {
 public:
  // Every rank calls it. Refuses plans that do not fit before it allocates anything.
  static absl::StatusOr<Arena> Allocate(Rank& rank, std::span<const proto::Plan> plans);
  // The same for one plan whose state lives in memory that outlasts the arena, such as an eager
  // tensor's. `state` has, by buffer, the address of each of the plan's STATE buffers.
  static absl::StatusOr<Arena> AllocateAround(Rank& rank, const proto::Plan& plan,
                                              std::vector<std::byte*> state);
  // Only that state: enough to fill or save a plan's variables, but not to run it.
  static Arena Over(std::vector<std::byte*> state);

  // Of the operand in slot 0 of its buffer, which is not in host memory.
  std::byte* AddressOf(const proto::Plan& plan, const proto::Operand& operand) const;
  std::span<std::byte> workspace() const;

 private:
  // Allocates `sizes_`. A refusal gives advice about `plan`.
  absl::Status Reserve(Rank& rank, const proto::Plan& plan);

  Buffer memory_;
  proto::Memory sizes_;
  std::vector<std::byte*> borrowed_state_;
};

}  // namespace troupe
