#pragma once

#include "job/graph/graph.h"
#include "job/job.pb.h"

namespace troupe {

// Appends one update for each trained variable, in the layout of its reduced gradient. Where the
// variable is stored whole and updated in shards, the shards are gathered back into it.
void AddUpdates(Graph& graph, const proto::Job& job, ValueId summary);

}  // namespace troupe
