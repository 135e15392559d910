// Splits a kernel's work over the calling thread's OpenMP team. The split depends only on the size
// of the work and of the team, so results repeat bit for bit.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"

namespace troupe {

// The size of the calling thread's team.
int TeamSize();
// oneDNN splits its work for the team that it was promised, and loses the share of any thread that
// is missing. So this overrides the OpenMP settings that could make a team smaller, except for
// TeamSizeLimit, which no program can raise and `threads` must not pass.
void SetTeamSize(int threads);
int TeamSizeLimit();

// The cores that OMP_PROC_BIND or OMP_PLACES has OpenMP bind its threads to. Empty if it binds
// none.
std::vector<int> OpenMpCores();

// Calls body(part) for each part below `parts`, side by side.
void RunParts(int parts, absl::FunctionRef<void(int part)> body);

// How many threads are worth waking for `count` items that each touch about `cost` elements.
int PartsFor(int64_t count, int64_t cost);

// Calls body(begin, end) on disjoint ranges, none empty, that cover [0, count).
void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> body);

// As ParallelFor, and adds up the results in order.
double ParallelSum(int64_t count, int64_t cost, absl::FunctionRef<double(int64_t, int64_t)> body);

}  // namespace troupe
