#pragma once

#include <memory>
#include <vector>

#include "comm/transport.h"

namespace troupe {

// A transport for each of `ranks` (at least one) threads of this process, in rank order. Buffers
// are touched only through the callers' streams, so the ranks may share a GPU. Sums add the members
// in their group's order.
//
// Calls that do not match give kInternal to at least one rank and kAborted to the rest. So does
// waiting for a rank whose transport is destroyed, once no other rank can go on either.
std::vector<std::unique_ptr<Transport>> NewThreadTransports(int ranks);

}  // namespace troupe
