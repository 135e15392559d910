#pragma once

#include <cstdint>
#include <span>

#include "job/graph/graph.h"

namespace troupe {

enum class Gathering : uint8_t {
  kOnceAStep,  // ZeRO 1 and 2.
  kEachPass,   // ZeRO 3: anew for the forward and for the backward pass of each micro-batch.
};

// Stores each variable in the given layout, and gathers it for its readers. A gather runs a little
// ahead of its first use, to overlap the work before that. Returns whether any layout differs.
bool ShardVariables(Graph& graph, std::span<const Layout> stored, Gathering gathering);

}  // namespace troupe
