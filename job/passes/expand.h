#pragma once

#include "job/graph/graph.h"

namespace troupe {

// Replaces each node whose op has OpDefinition::expand. Returns whether there were any.
bool ExpandOps(Graph& graph);

}  // namespace troupe
