#pragma once

#include <string_view>

#include "base/status.h"
#include "job/graph/graph.h"

namespace troupe {

// Checks what every pass must leave true. A failure is a bug in the pass that it names.
absl::Status Verify(const Graph& graph, std::string_view pass);

}  // namespace troupe
