#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "base/status.h"
#include "runtime/device/device.h"
#include "runtime/execute/state_view.h"

namespace troupe {

// A batch norm changes its running averages in the forward pass, before anyone knows that the step
// has bad data. They are copied before each step, so that such a step can be undone.
class RunningBackup {
 public:
  // Keeps the copies of the last `steps` steps.
  static absl::StatusOr<RunningBackup> Create(const StateView& state, Device& device,
                                              int64_t steps);

  // On the compute stream, before each of its firings. Only a step's first call copies.
  absl::Status SaveBefore(int64_t step, Stream& stream);
  // Puts back what was there before `step`. No step may be running.
  absl::Status Restore(int64_t step, Stream& stream) const;

 private:
  std::byte* CopyOf(int64_t step) const { return copies_.get() + (step % steps_ * bytes_); }

  std::vector<std::span<std::byte>> ranges_;
  int64_t bytes_ = 0;  // Of all ranges.
  int64_t steps_ = 1;
  int64_t saved_step_ = -1;
  Buffer copies_;
};

}  // namespace troupe
