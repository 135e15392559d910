#pragma once

#include "job/graph/graph.h"

namespace troupe {

// After layouts are chosen. With split experts, a routed product gives each rank the rows of its
// own experts and zeros for the rest, and the next one reads only those rows again. So where all
// that lies between works row by row, this drops the all-reduce. Returns whether it dropped any.
bool KeepOwnRows(Graph& graph);

}  // namespace troupe
