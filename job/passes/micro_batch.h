#pragma once

#include <cstdint>

#include "base/status.h"
#include "job/graph/graph.h"

namespace troupe {

// Splits the step along time, by the same sharding rules as along a mesh axis: inputs are S(0),
// variables B, and sums over the batch P, which accumulate. A sum over inputs alone, such as the
// count of labels, is taken over the whole step beforehand. Refuses an op that mixes samples, and a
// loss that is not linear in its sums over the batch. Returns whether there are several.
absl::StatusOr<bool> SplitIntoMicroBatches(Graph& graph, int64_t micro_batches, bool two_pass);

}  // namespace troupe
