// What is random about an epoch: its order, and how its samples vary. It is computed, never stored,
// so it needs no memory, and every rank and every resumed run finds the same.
#pragma once

#include <cstdint>

namespace troupe {

// The row at `position` in a random permutation of [0, rows).
int64_t ShuffledRow(uint64_t seed, int64_t epoch, int64_t rows, int64_t position);

// How many tokens later the epoch's windows start: a random number in [0, window).
int64_t WindowPhase(uint64_t seed, int64_t epoch, int64_t window);

// The random numbers that one row gets in one epoch, in a fixed sequence.
class SampleDraws {
 public:
  SampleDraws(uint64_t seed, int64_t epoch, int64_t row) : seed_(seed), epoch_(epoch), row_(row) {}

  // In [0, most].
  int64_t UpTo(int64_t most);
  // In [low, high).
  double Between(double low, double high);

 private:
  uint64_t Next();

  uint64_t seed_;
  int64_t epoch_;
  int64_t row_;
  uint64_t drawn_ = 0;
};

}  // namespace troupe
