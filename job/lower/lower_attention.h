// Under a causal mask, the last rank's queries see nearly all keys and the first rank's nearly
// none. So each rank keeps the first half of its queries, and trades the second half with the rank
// that is as far from the other end. All then have the same work.
#pragma once

#include <span>

#include "job/lower/emitter.h"
#include "job/lower/lower_chunks.h"

namespace troupe {

// Whether the node is causal attention, or its gradient, with split queries.
bool TradesQueries(const Graph& graph, const Node& node);

// For the current node, which is such a one.
void LowerTradingQueries(Emitter& emitter, std::span<const Shard> inputs,
                         std::span<const Shard> outputs, KernelEmitter emit_kernel);

}  // namespace troupe
