#pragma once

#include "base/status.h"
#include "job/graph/graph.h"
#include "job/job.pb.h"

namespace troupe {

// Has each group's rule append the updates of its trained variables, in the layouts of their
// reduced gradients. The sources of all optimiser state come first, in the variables' order.
absl::Status AddUpdates(Graph& graph, const proto::Job& job, ValueId summary);

}  // namespace troupe
