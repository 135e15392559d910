#pragma once

#include <span>

#include "job/graph/graph.h"

namespace troupe {

// ZeRO 3: stores each variable in the given layout, and gathers it anew for the forward and for the
// backward pass of each micro-batch. A gather runs a little ahead of its first use, to overlap the
// work before that.
void ShardVariables(Graph& graph, std::span<const Layout> stored);

}  // namespace troupe
