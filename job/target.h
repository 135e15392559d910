#pragma once

#include "job/device_kind.h"

namespace troupe {

// What a job is compiled for.
struct Target {
  int rank = 0;
  DeviceKind device = DeviceKind::kCpu;
  int threads = 1;                // Of a CPU rank, which sizes its workspace.
  bool one_op_per_actor = false;  // For debugging. Nothing is fused either.
};

}  // namespace troupe
