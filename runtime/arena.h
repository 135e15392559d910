#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/buffer.h"
#include "base/status.h"
#include "job/plan.pb.h"
#include "runtime/rank.h"

namespace troupe {

// A rank's one allocation on its device. The plans of a job share it: they run one at a time, and
// keep their variables at the same offsets.
class Arena {
 public:
  // Every rank calls it. Refuses plans that do not fit before it allocates anything.
  static absl::StatusOr<Arena> Allocate(Rank& rank, std::span<const proto::Plan> plans);

  // Of the operand in slot 0 of its buffer, which is not in host memory.
  std::byte* AddressOf(const proto::Plan& plan, const proto::Operand& operand) const;
  std::span<std::byte> workspace() const;

 private:
  Buffer memory_;
  proto::Memory sizes_;
};

}  // namespace troupe
