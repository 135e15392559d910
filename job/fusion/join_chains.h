// Makes one chain of two nodes that work element by element.
#pragma once

#include <optional>
#include <vector>

#include "job/graph/graph.h"

namespace troupe {

// Whether a chain can do the node's work.
bool IsChainable(const Graph& graph, const Node& node);

bool OnlyConvertsToBF16(const Graph& graph, const Node& node);

// One node that does the work of `earlier` and then of `later`, whose outputs have one shape and
// layout. Unset if that is more than a chain can hold. `uses` counts each value's readers, and is
// brought up to date. A result of `earlier` that has none left is no longer stored.
std::optional<Node> JoinChains(const Graph& graph, const Node& earlier, const Node& later,
                               std::vector<int>& uses);

}  // namespace troupe
