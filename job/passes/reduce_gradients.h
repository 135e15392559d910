#pragma once

#include <vector>

#include "job/graph/graph.h"

namespace troupe {

// Reshards each trained variable's gradient, as soon as it is complete, to the layout in which the
// variable is updated. That is the variable's own, or under ZeRO a split of it along each mesh axis
// but "replica" where the variable is B and its gradient P. From stage 2, each micro-batch's
// gradient is reduced before it accumulates. A variable that the loss ignores gets zeros. `sharded`
// marks variables, by their place in the job, that are at stage 1 even so.
void ReduceGradients(Graph& graph, int zero_stage, const std::vector<bool>& sharded = {});

}  // namespace troupe
