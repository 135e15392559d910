#pragma once

#include <string>

#include "job/graph/graph.h"

namespace troupe {

// A line for each node, in order, and then one for each result of the graph:
//
//   %h = matmul {transpose_b=true} (%x, %w) : F32[4, 8] S(0)  // @stage0 micro-batch phase=2
//
// A value has its name, with a number if an earlier one has that name too. Its SBP follows its type
// once it has one. A loop's blocks follow its node, indented. The text is for people and for tests
// of passes, and nothing reads it back.
std::string ToString(const Graph& graph);

}  // namespace troupe
