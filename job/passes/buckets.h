#pragma once

#include <cstdint>

#include "job/graph/graph.h"

namespace troupe {

// Large enough to hide a collective's latency, and small enough to start while the backward pass
// has work left to overlap.
inline constexpr int64_t kBucketBytes = int64_t{25} << 20U;

// Once nodes have their phases. Joins collectives that follow one another into flat buckets:
// reductions of gradients in the place of the last, and gathers of variables in that of the first.
// An all-reduce's gradients are computed in their bucket. ZeRO's reduce-scatters and gathers must
// be copied in and out, and are joined only with `packs`.
void FillBuckets(Graph& graph, bool packs);

// Moves the collectives of gradients and variables to the background stream, if the step has other
// traffic that would wait behind them. Returns whether it has.
bool MoveToBackground(Graph& graph);

}  // namespace troupe
