#pragma once

#include <cstdint>
#include <span>

#include "job/graph/graph.h"
#include "job/passes/joint_products.h"
#include "job/report/hardware.h"
#include "job/search/model_cost.h"

namespace troupe {

struct TensorSplit {
  // Of each variable, and of each op's output that must differ from what its inputs lead to.
  AxisSplit split;
  ValueIds sums;  // Those outputs that are partial sums until they are made B.
};

// Splits every product with a weight over `ranks` ranks, in the way with the least modelled time,
// which in a transformer is by columns and then by rows. `graph` is a forward graph with no layout;
// `fixed` holds what the job itself says. Each of `parts` is split as if it were a variable.
TensorSplit ChooseTensorSplit(const Graph& graph, int64_t ranks, const AxisSplit& fixed,
                              std::span<const WeightPart> parts, const Hardware& hardware);

}  // namespace troupe
