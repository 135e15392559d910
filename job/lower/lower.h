#pragma once

#include "base/status.h"
#include "job/graph/graph.h"
#include "job/job.pb.h"
#include "job/plan/plan.pb.h"
#include "job/plan/target.h"

namespace troupe {

// One rank's Plan for a compiled step of `job`. Only that rank's share is worked out.
absl::StatusOr<proto::Plan> Lower(const Graph& graph, const proto::Job& job, const Target& target);
// The same in less memory, for a caller that has no more use for the graph.
absl::StatusOr<proto::Plan> Lower(Graph&& graph, const proto::Job& job, const Target& target);

}  // namespace troupe
