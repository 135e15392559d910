// The part of a chunk's backward pass that the stage before does not wait for. It is split off
// after fusion, so that every schedule runs the same kernels on the same numbers.
#pragma once

#include <vector>

#include "job/graph/graph.h"

namespace troupe {

// By value: the value whose memory it is a view of, or else itself.
ValueIds OwnersOf(const Graph& graph);

// By node: whether it can wait. Those are the products of a backward pass from which nothing is
// sent on, and all that follows from them in that phase. The first chunk sends nothing, and has
// none.
std::vector<bool> FindWeightGradients(const Graph& graph);

// Stops nodes from overwriting what a node that `waits` still needs, or the next micro-batch would
// fill again before that has run.
void KeepInputsOfWaiting(Graph& graph, const std::vector<bool>& waits);

}  // namespace troupe
