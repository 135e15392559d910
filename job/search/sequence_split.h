// The rules that split a model's sequence, for a forward graph with no layout.
#pragma once

#include <cstdint>

#include "job/graph/graph.h"
#include "job/search/model_cost.h"
#include "job/search/tensor_split.h"

namespace troupe {

// Context parallelism. The sequence axis is the one that attention mixes, or in a model without
// attention the second of its inputs. This splits it in the inputs, and again wherever an op such
// as a shift or a reshape has lost the split. Empty: the model has no such axis.
AxisSplit SplitSequence(const Graph& graph);

// Sequence parallelism. Turns the all-reduces of a tensor split into reduce-scatters along the
// sequence, and gathers again before the next product, so that each rank does only its share of the
// norms and residuals in between. It leaves a sequence alone that is shorter than `least_length`.
void SplitSequenceBetweenBlocks(const Graph& graph, int64_t least_length, const AxisSplit& fixed,
                                TensorSplit& chosen);

}  // namespace troupe
