#pragma once

#include "base/status.h"
#include "job/device_kind.h"
#include "job/graph/graph.h"
#include "job/job.pb.h"
#include "job/plan.pb.h"

namespace troupe {

struct Target {
  int rank = 0;
  DeviceKind device = DeviceKind::kCpu;
  int threads = 1;                // Of a CPU rank, which sizes its workspace.
  bool one_op_per_actor = false;  // For debugging.
};

// One rank's Plan for a compiled step of `job`. Only that rank's share is worked out.
absl::StatusOr<proto::Plan> Lower(const Graph& graph, const proto::Job& job, const Target& target);

}  // namespace troupe
