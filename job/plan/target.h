#pragma once

#include <cstdint>

#include "job/kinds/device_kind.h"

namespace troupe {

// What a job is compiled for.
struct Target {
  int rank = 0;
  DeviceKind device = DeviceKind::kCpu;
  int threads = 1;                // Of a CPU rank, which sizes its workspace.
  bool one_op_per_actor = false;  // For debugging. Nothing is fused either.
  // Ops get smaller workspaces, and so work in slices, where the plan would pass this.
  int64_t memory_limit = INT64_MAX;
  // The client computes with the variables too, so only ZeRO 3 may store them in shards.
  bool shares_variables = false;
};

}  // namespace troupe
