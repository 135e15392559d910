#pragma once

#include <memory>
#include <vector>

#include "job/graph/graph.h"
#include "job/graph/loop.h"

namespace troupe {

// Gives layouts to a graph whose sources have theirs.
using BlockChooser = void (*)(Graph&);

// The loop with layouts in its blocks. `layouts` come as what the node's inputs have, and leave as
// what its inputs, then its outputs, must have.
std::shared_ptr<const Loop> PlaceLoop(const Loop& original, std::vector<Layout>& layouts,
                                      BlockChooser choose);

}  // namespace troupe
