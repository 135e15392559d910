#pragma once

#include <vector>

#include "job/graph/graph.h"

namespace troupe {

// Groups the ranks whose plans differ only in which shards and peers they name, so that one plan
// can stand for each group. Groups and their members are in rank order.
std::vector<std::vector<int>> RankClasses(const Graph& graph);

}  // namespace troupe
