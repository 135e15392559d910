#pragma once

#include <cstdint>

#include "job/graph/graph.h"

namespace troupe {

// Large enough to hide a collective's latency, and small enough to start while the backward pass
// has work left to overlap.
inline constexpr int64_t kBucketBytes = int64_t{25} << 20U;

// ZeRO's reduce-scatters and gathers must be copied into a bucket and out of it. That is a second
// copy, and ZeRO is there to save memory, so a small model's buckets are a share of its weights.
enum class Packing : uint8_t {
  kNone,
  kFewBuckets,
  kSmallBuckets,  // For a rank that never holds all the gradients.
};

// Once nodes have their phases. Joins collectives that follow one another into flat buckets:
// reductions of gradients in the place of the last, and gathers of variables in that of the first.
// An all-reduce's gradients are computed in their bucket.
void FillBuckets(Graph& graph, Packing packing);

// Moves the collectives of gradients and variables to the background stream, if the step has other
// traffic that would wait behind them. Returns whether it has.
bool MoveToBackground(Graph& graph);

}  // namespace troupe
