#pragma once

#include "job/graph/graph.h"

namespace troupe {

// Replaces each node whose op has OpDefinition::expand.
void ExpandOps(Graph& graph);

}  // namespace troupe
