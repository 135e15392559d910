// The order of a shuffled epoch. It is computed, never stored, so it needs no memory, and every
// rank and every resumed run finds the same one.
#pragma once

#include <cstdint>

namespace troupe {

// The row at `position` in a random permutation of [0, rows).
int64_t ShuffledRow(uint64_t seed, int64_t epoch, int64_t rows, int64_t position);

// How many tokens later the epoch's windows start: a random number in [0, window).
int64_t WindowPhase(uint64_t seed, int64_t epoch, int64_t window);

}  // namespace troupe
