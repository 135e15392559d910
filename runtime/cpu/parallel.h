// Splits a kernel's work over the calling thread's team. The split depends only on the size of the
// work and of the team, and not on which thread takes a part, so results repeat bit for bit.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace troupe {

// The size of the calling thread's team, with that thread. It is 1 until it is set.
int TeamSize();
void SetTeamSize(int threads);

// Calls body(part) for each part below `parts`, side by side. The team must have that many threads.
void RunParts(int parts, absl::FunctionRef<void(int part)> body);

// Calls body(task, part) for each task below `tasks`, in whichever of `parts` parts is free first.
void RunTasks(int64_t tasks, int parts, absl::FunctionRef<void(int64_t task, int part)> body);

// How many threads are worth waking for `count` items that each touch about `cost` elements.
int PartsFor(int64_t count, int64_t cost);

// Calls body(begin, end) on disjoint ranges, none empty, that cover [0, count).
void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> body);

// As ParallelFor, and adds up the results in order.
double ParallelSum(int64_t count, int64_t cost, absl::FunctionRef<double(int64_t, int64_t)> body);

}  // namespace troupe
