#pragma once

#include <cstdint>
#include <map>

#include "job/graph/graph.h"
#include "job/report/hardware.h"

namespace troupe {

// The SBP, along the tensor axis, of each variable, and of each op's output that must differ from
// what its inputs lead to.
using TensorSplit = std::map<ValueId, Sbp>;

// Splits every product with a weight over `parts` ranks, in the way with the least modelled time,
// which in a transformer is by columns and then by rows. `graph` is a forward graph with no layout;
// `fixed` holds what the job itself says.
TensorSplit ChooseTensorSplit(const Graph& graph, int64_t parts, const TensorSplit& fixed,
                              const Hardware& hardware);

}  // namespace troupe
