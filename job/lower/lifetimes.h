#pragma once

#include <limits>
#include <vector>

#include "job/plan/plan.pb.h"

namespace troupe {

// From the first to the last instruction during which a buffer may be in use, both included.
// Instructions are numbered through the plan's actors, so all micro-batches fold onto one line.
struct Lifetime {
  int first = std::numeric_limits<int>::max();
  int last = -1;
};

// Buffers whose lifetimes do not meet are never in use together, however the streams interleave. A
// collective's buffers are live from the last compute that it waits for until the first compute
// that waits for it. Sharing memory therefore adds no waits, and takes no overlap away.
std::vector<Lifetime> LifetimesOf(const proto::Plan& plan);

}  // namespace troupe
