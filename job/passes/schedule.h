// The one order of firings that all ranks follow.
//
// Every node gets a phase, and runs for micro-batch m at time `phase + 4 * m`; ties go by the order
// of the nodes. Each rank runs its own part of that one sequence. So whichever collective is the
// oldest one still waiting, every rank in it has nothing earlier left to do, and no plan can
// deadlock.
//
// Of S pipeline stages, stage s runs forward in phase 2s and backward in phase 2(2S - 1 - s).
// Transfers between stages take the odd phases in between. With two stages:
//
//   time      0   2   4   6   8   10  12  14
//   stage 0   F0      F1  B0  F2  B1      B2
//   stage 1       F0  B0  F1  B1  F2  B2
//
// A stage's two phases always differ by 2 modulo 4, so a step of 4 between micro-batches makes it
// alternate forward and backward passes. That is the 1F1B schedule, in which stage s holds the
// activations of at most S - s micro-batches.
#pragma once

#include <cstdint>

#include "job/graph/graph.h"

namespace troupe {

// Before the first micro-batch. Any other node that runs once a step runs with the last.
inline constexpr int kProloguePhase = -1;
inline constexpr int kPhasesPerMicroBatch = 4;

constexpr int64_t TimeOf(int phase, int64_t micro_batch) {
  return phase == kProloguePhase ? phase : phase + kPhasesPerMicroBatch * micro_batch;
}

// Sets each node's phase, and sorts the nodes by it.
void Schedule(Graph& graph);

}  // namespace troupe
