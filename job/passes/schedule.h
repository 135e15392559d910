// The one order of firings that all ranks follow.
//
// Every node gets a phase, and runs for micro-batch m at time phase + 4m; ties go by the order of
// the nodes. Each rank runs its own part of that one sequence, so the oldest waiting collective can
// always start, and no plan can deadlock. Of S pipeline stages, stage s runs forward in phase 2s
// and backward in phase 2(2S - 1 - s), and transfers take the odd phases between. That is 1F1B: a
// stage alternates its passes, and holds at most S - s micro-batches.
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
