// A joint projection, such as that of q, k and v, is one matmul whose result is sliced. A split of
// its columns would give one rank all of q and another all of v. These rewrites slice the weight
// instead, so that each part is a matmul of its own and can be split by heads. The variable keeps
// its shape, and its parts are dealt out once a step.
#pragma once

#include <functional>
#include <vector>

#include "job/graph/graph.h"

namespace troupe {

// A slice of a variable, for the slice or split op of the job that has this origin.
struct WeightPart {
  int origin = 0;
  ValueId variable = kNoValue;
  ValueId part = kNoValue;
  int axis = 0;
};

// Before autograd. Rewrites the slices and splits of a last axis that `wanted` picks, if they cut
// up nothing but the result of a product with a variable, with its bias and the like. The nodes
// that they replace are left for Prune.
std::vector<WeightPart> SeparateProducts(Graph& graph,
                                         const std::function<bool(const Node&)>& wanted);

// The same for those whose `sbp` splits the axis that they cut. Returns whether there were any.
bool SeparateSplitProducts(Graph& graph);

}  // namespace troupe
