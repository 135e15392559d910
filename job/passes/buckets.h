#pragma once

#include <cstdint>

#include "job/graph/graph.h"

namespace troupe {

// Large enough to hide a collective's latency, and small enough to start while the backward pass
// has work left to overlap.
inline constexpr int64_t kBucketBytes = int64_t{25} << 20U;

// After scheduling. Joins all-reduces of gradients that are ready one after another into buckets,
// each in the place of its last member.
void BucketGradients(Graph& graph, int64_t bucket_bytes = kBucketBytes);

}  // namespace troupe
