// What one run of a kernel takes, worked out with no device.
#pragma once

#include <cstdint>

#include "job/kinds/device_kind.h"
#include "runtime/device/kernel.h"

namespace troupe {

struct KernelCost {
  // A call to a library counts as one. A GPU's plain copies and fills count as none.
  int64_t launches = 1;
  // Of its operands, as far as it reads and writes them. What it reads again from a cache, and its
  // workspace, do not count.
  int64_t bytes = 0;
  bool library = false;  // cuBLASLt or cuDNN does the work.
  bool tensor_cores = false;
};

// For aligned operands, and libraries that take what they are expected to. A run says where they do
// not.
KernelCost CostOf(const KernelSpec& spec, DeviceKind device);

}  // namespace troupe
