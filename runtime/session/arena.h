#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/buffer.h"
#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/execute/rank.h"

namespace troupe {

// A session's device memory, which has two parts. State outlives steps, and never moves. Scratch
// holds the transient buffers and the workspace of whichever plan is running, so all plans share it
// and it is as large as the largest needs.
class Arena {
 public:
  explicit Arena(Rank& rank) : rank_(rank) {}

  struct Request {
    int64_t state_bytes = 0;    // In addition to what there is.
    int64_t scratch_bytes = 0;  // In all.
  };

  // Every rank calls it. It refuses a request that does not fit, with advice about `plan`, and
  // otherwise says whether granting it will move the scratch of any rank.
  absl::StatusOr<bool> Check(const Request& request, const proto::Plan& plan) const;
  // Every rank calls it, and all fail together. It returns the new state, which is zeroed.
  absl::StatusOr<std::shared_ptr<std::byte>> Grant(const Request& request);

  std::byte* scratch() const { return scratch_.get(); }
  int64_t scratch_bytes() const { return scratch_bytes_; }
  void FreeScratch();

 private:
  absl::Status Allocate(const Request& request, Buffer& state);

  Rank& rank_;
  Buffer scratch_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace troupe
