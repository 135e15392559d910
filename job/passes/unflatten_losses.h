#pragma once

#include "job/graph/graph.h"

namespace troupe {

// Before autograd. Models flatten their logits to [batch * time, classes] for the loss, and a split
// of the time axis cannot pass through that. So on a placement with a context axis, a cross-entropy
// reads the logits as they were, and its labels take their shape. Returns whether any does.
bool UnflattenLosses(Graph& graph);

}  // namespace troupe
