#pragma once

#include <deque>

#include "job/graph/graph.h"
#include "job/job.pb.h"
#include "job/kinds/device_kind.h"
#include "job/lower/emitter.h"
#include "job/plan/plan.pb.h"
#include "job/plan/target.h"

namespace troupe {

// The instructions of plan.rank(), in the graph's order. Adds their buffers and groups to `plan`,
// with the variables, outputs and report.
std::deque<Task> LowerNodes(const Graph& graph, const proto::Job& job, const Target& target,
                            proto::Plan& plan);
// Frees each node once it is lowered, so that the graph and the plan are never both whole.
std::deque<Task> LowerNodes(Graph&& graph, const proto::Job& job, const Target& target,
                            proto::Plan& plan);

}  // namespace troupe
