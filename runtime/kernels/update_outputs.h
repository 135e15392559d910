#pragma once

#include "runtime/device/kernel.h"
#include "runtime/kernels/reals.h"

namespace troupe {

// An update writes its variable, then its state, and perhaps last the variable's BF16 copy.
class UpdateOutputs {
 public:
  explicit UpdateOutputs(const KernelSpec& spec)
      : has_copy_(spec.outputs.back().dtype == DType::kBF16),
        has_state_(spec.outputs.size() > (has_copy_ ? 2 : 1)) {}

  // Each is null if the update has none.
  float* Velocity(const Launch& launch) const {
    return has_state_ ? launch.Output<float>(1) : nullptr;
  }
  Reals Copy(const Launch& launch) const {
    return {has_copy_ ? launch.outputs.back() : nullptr, true};
  }

 private:
  bool has_copy_;
  bool has_state_;
};

}  // namespace troupe
