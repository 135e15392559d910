// What the searches need to know of a forward graph that has no layout yet.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/graph/graph.h"
#include "job/report/hardware.h"

namespace troupe {

// The SBP along one mesh axis of the inputs, variables and ops' outputs that a rule decides.
using AxisSplit = std::map<ValueId, Sbp>;

// The forward graph of the model alone, on one rank.
absl::StatusOr<Graph> BareGraph(JobFile file);

// Of the whole node on one rank, forward only.
double NodeSeconds(const Graph& graph, const Node& node, const Hardware& hardware);

// For each op of the job, in order.
struct OpProfile {
  double seconds = 0;
  int64_t output_bytes = 0;
  int64_t crossing_bytes = 0;  // Of the earlier ops' outputs that this op or a later one reads.
  // How many activations those are, without the ones that are far smaller than the largest.
  int crossing_activations = 0;
};

std::vector<OpProfile> ProfileOps(const Graph& graph, int ops, const Hardware& hardware);

}  // namespace troupe
