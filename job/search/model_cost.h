// What the searches need to know of a forward graph that has no layout yet.
#pragma once

#include <cstdint>
#include <vector>

#include "job/graph/graph.h"
#include "job/report/hardware.h"

namespace troupe {

// Of the whole node on one rank, forward only.
double NodeSeconds(const Graph& graph, const Node& node, const Hardware& hardware);

// For each op of the job, in order.
struct OpProfile {
  double seconds = 0;
  int64_t output_bytes = 0;
  int64_t crossing_bytes = 0;  // Of the earlier ops' outputs that this op or a later one reads.
};

std::vector<OpProfile> ProfileOps(const Graph& graph, int ops, const Hardware& hardware);

}  // namespace troupe
