#include "runtime/data/shuffle.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "runtime/device/random.h"

namespace troupe {
namespace {

constexpr uint64_t kRounds = 8;
// A Feistel network on fewer bits than twice this favours some orders.
constexpr uint64_t kLeastHalfBits = 4;

// `use` and `value` are below 2^32.
uint64_t Draw(uint64_t seed, int64_t epoch, uint64_t use, uint64_t value) {
  constexpr uint64_t kSalt = 0x73687566666C6521;  // Keeps clear of the tensors' keys.
  const RandomWords words = Philox(seed ^ kSalt, (use << 32U) | value, epoch);
  return (uint64_t{words.word[1]} << 32U) | words.word[0];
}

}  // namespace

int64_t ShuffledRow(uint64_t seed, int64_t epoch, int64_t rows, int64_t position) {
  const uint64_t bits = std::bit_width(static_cast<uint64_t>(rows - 1));
  const uint64_t half_bits = std::max(kLeastHalfBits, (bits + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  // A Feistel network permutes a power of four of numbers. Following its cycle to the next one
  // below `rows` permutes just those.
  auto row = static_cast<uint64_t>(position);
  while (true) {
    uint64_t left = row >> half_bits;
    uint64_t right = row & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left ^= Draw(seed, epoch, round, right) & mask;
      std::swap(left, right);
    }
    row = (left << half_bits) | right;
    if (std::cmp_less(row, rows)) return static_cast<int64_t>(row);
  }
}

int64_t WindowPhase(uint64_t seed, int64_t epoch, int64_t window) {
  return static_cast<int64_t>(Draw(seed, epoch, kRounds, 0) % window);
}

// The order and the phase take the uses up to kRounds.
uint64_t SampleDraws::Next() { return Draw(seed_, epoch_, kRounds + ++drawn_, row_); }

int64_t SampleDraws::UpTo(int64_t most) { return static_cast<int64_t>(Next() % (most + 1)); }

double SampleDraws::Between(double low, double high) {
  return low + ((high - low) * static_cast<double>(Next() >> 11U) * 0x1p-53);
}

}  // namespace troupe
