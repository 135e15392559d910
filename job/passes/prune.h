#pragma once

#include "job/graph/graph.h"

namespace troupe {

// Removes the nodes that no output, metric or gradient needs. Variables stay.
void Prune(Graph& graph);

}  // namespace troupe
