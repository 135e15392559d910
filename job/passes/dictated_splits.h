// The two ops whose split is not left to the traffic that it causes at once, because the cheapest
// choice there is dear for all that follows.
#pragma once

#include "job/graph/graph.h"
#include "job/layout/choose_signature.h"

namespace troupe {

// Attention on a split sequence trades it for a split of the heads, if the ranks divide them
// evenly, and otherwise keeps its queries split and gathers the keys and values. Its result returns
// to the split of the sequence. A routed product brings the rows to split experts, and never the
// experts to the rows.
void DictateSplits(const Node& node, SignatureRequest& request);

// The mesh axes along which an attention node, with its layouts, splits its queries.
std::vector<int> AxesSplittingQueries(const Graph& graph, const Node& node);

}  // namespace troupe
