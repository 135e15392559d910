#pragma once

#include "job/graph/graph.h"

namespace troupe {

// Removes the nodes that no output, metric or gradient needs. Variables stay. Returns whether there
// were any.
bool Prune(Graph& graph);

}  // namespace troupe
