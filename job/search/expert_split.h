// Expert parallelism, for a forward graph with no layout. The ranks gather their tokens, each runs
// its own experts on the rows that name them, and a reduce-scatter brings each token's sum home. No
// size depends on the routes, so no token is dropped and no count goes to the host.
#pragma once

#include <cstdint>
#include <vector>

#include "job/graph/graph.h"
#include "job/search/model_cost.h"

namespace troupe {

struct ExpertSplit {
  AxisSplit split;                // Empty: no variable has an expert for each rank.
  std::vector<int> gathered_ops;  // Those whose results have room for the rows of all ranks.
};

ExpertSplit SplitExperts(const Graph& graph, int64_t ranks);

}  // namespace troupe
