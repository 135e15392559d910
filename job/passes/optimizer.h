#pragma once

#include <vector>

#include "base/status.h"
#include "job/graph/graph.h"
#include "job/job.pb.h"
#include "job/kinds/device_kind.h"

namespace troupe {

// For each of the job's variables, whether ranks share its update out when `zero` is unset. A
// reduce-scatter and an all-gather send what an all-reduce does, and leave each rank less to
// update.
std::vector<bool> ShardedByDefault(const proto::Job& job, DeviceKind device);

// Has each group's rule append the updates of its trained variables, in the layouts of their
// reduced gradients. The sources of all optimiser state come first, in the variables' order.
absl::Status AddUpdates(Graph& graph, const proto::Job& job, ValueId summary);

}  // namespace troupe
