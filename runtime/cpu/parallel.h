// Splits a kernel's work over the calling thread's OpenMP team. The split depends only on the size
// of the work and of the team, so results repeat bit for bit.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace troupe {

// The size of the calling thread's team.
int TeamSize();
void SetTeamSize(int threads);

// Calls body(part) for each part below `parts`, side by side.
void RunParts(int parts, absl::FunctionRef<void(int part)> body);

// How many threads are worth waking for `count` items that each touch about `cost` elements.
int PartsFor(int64_t count, int64_t cost);

// Calls body(begin, end) on disjoint ranges, none empty, that cover [0, count).
void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> body);

// As ParallelFor, and adds up the results in order.
double ParallelSum(int64_t count, int64_t cost, absl::FunctionRef<double(int64_t, int64_t)> body);

}  // namespace troupe
