#pragma once

#include <cstdint>

#include "runtime/cuda/launch.h"
#include "runtime/device/kernel.h"

namespace troupe::cuda {

// For a kernel that may add to its first output; see ops::Matmul. A CUDA graph serves every
// micro-batch, so a kernel that accumulates always adds, and its total is cleared for the first.
class Addend {
 public:
  Addend(ops::OptionalInput input, bool accumulates, const Operand& result);

  bool exists() const { return input_ || accumulates_; }
  // Puts it in the output.
  absl::Status Load(const Launch& launch) const;

 private:
  ops::OptionalInput input_;
  bool accumulates_;
  int64_t bytes_;
  GpuFunction<const StepCounters*, int64_t, float*> clear_;
};

}  // namespace troupe::cuda
