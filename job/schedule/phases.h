// A phase is the nodes that run together for one micro-batch.
//
// Of C chunks, chunk c runs forward in phase 2c and backward in phase 2(2C - 1 - c). Transfers
// between stages take the odd phases in between. Fusion stays within these phases, which are the
// same for every schedule; timetable.h then decides when each runs.
#pragma once

#include "job/graph/graph.h"

namespace troupe {

constexpr int ForwardPhase(int chunk) { return 2 * chunk; }
constexpr int BackwardPhase(int chunk, int chunks) { return 2 * (2 * chunks - 1 - chunk); }
constexpr bool IsTransfer(int phase) { return phase % 2 == 1; }

// Sets each node's phase, and sorts the nodes by it.
void AssignPhases(Graph& graph);
// Keeps the order within a phase.
void SortByPhase(Graph& graph);

}  // namespace troupe
