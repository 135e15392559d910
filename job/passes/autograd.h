#pragma once

#include "base/status.h"
#include "job/graph/graph.h"

namespace troupe {

// Appends the backward pass of the loss, and sets the gradient of each trained variable that the
// loss depends on. A tensor's uses add up on their own placement before they move.
absl::Status AddGradients(Graph& graph);

// Leaves only the forward pass of each custom_gradient, as AddGradients does at its end.
void DropCustomGradients(Graph& graph);

// A vector-Jacobian product: the backward pass from one value, apart from its forward pass.
struct Vjp {
  // Has the forward graph's values under the same ids, but only backward nodes. Its variables have
  // their gradients set. No node in it makes the forward values that it reads, or `cotangent`.
  Graph graph;
  ValueId cotangent = kNoValue;  // The gradient of the result, which the caller supplies.
};
// For a graph without loops, since differentiating a loop changes the forward pass too.
absl::StatusOr<Vjp> VjpOf(const Graph& forward, ValueId result);

}  // namespace troupe
