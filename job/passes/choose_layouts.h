#pragma once

#include "job/graph/graph.h"

namespace troupe {

// Gives every tensor a layout, op by op, and inserts a reshard wherever an op needs another layout
// than its input has. A tensor is resharded to any one layout once. Identities disappear.
void ChooseLayouts(Graph& graph);

}  // namespace troupe
