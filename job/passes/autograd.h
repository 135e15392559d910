#pragma once

#include "base/status.h"
#include "job/graph/graph.h"

namespace troupe {

// Appends the backward pass of the loss, and sets the gradient of each trained variable that the
// loss depends on. A tensor's uses add up on their own placement before they move.
absl::Status AddGradients(Graph& graph);

}  // namespace troupe
