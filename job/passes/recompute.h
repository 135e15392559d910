#pragma once

#include "job/graph/graph.h"

namespace troupe {

// Makes the backward pass read copies of the ops marked `recompute`, each run just before it is
// first needed. A copy keeps its op's random key, so dropout draws the same mask. Returns whether
// any op is marked.
bool Recompute(Graph& graph);

}  // namespace troupe
