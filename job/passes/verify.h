#pragma once

#include <cstdint>
#include <deque>
#include <string_view>

#include "base/status.h"
#include "job/graph/graph.h"

namespace troupe {

// The nodes of one graph that have passed, by their first output. Most passes change few nodes, and
// a node whose op and operands are as they were needs no types inferred or sharding rule made.
struct VerifiedNode {
  Op op;
  uint64_t operands = 0;  // A hash of their types and layouts.
};
using VerifiedNodes = std::deque<VerifiedNode>;

// Checks what every pass must leave true, in the blocks of loops too: nodes are in an order that
// can run, every type is what its op infers, only operands that may be BF16 are, and once layouts
// are chosen each op's are a legal signature. A failure is a bug in the pass that it names.
absl::Status Verify(const Graph& graph, std::string_view pass, VerifiedNodes* verified = nullptr);

}  // namespace troupe
