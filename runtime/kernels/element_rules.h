// What both devices' kernels compute for one element, where it is not a scalar function of floats.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "runtime/kernels/dropout_mask.h"

namespace troupe {

// b is not 0. The lowest integer divided by -1 wraps, where the processor would trap.
template <typename T>
TROUPE_HOST_DEVICE T FloorDivide(T a, T b) {
  if (b == -1) return static_cast<T>(-static_cast<std::make_unsigned_t<T>>(a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

// Whether a stable sort puts position i of `line` before position j. NaN is largest.
template <typename T>
TROUPE_HOST_DEVICE bool SortsBefore(const T* line, int64_t i, int64_t j, bool descending) {
  const T first = line[descending ? j : i];
  const T second = line[descending ? i : j];
  const bool first_is_nan = std::isnan(static_cast<double>(first));
  const bool second_is_nan = std::isnan(static_cast<double>(second));
  if (first == second || (first_is_nan && second_is_nan)) return i < j;
  return first < second || second_is_nan;
}

// Element `index` of a shard of `uniform`, whose place in the whole tensor the mask knows.
TROUPE_HOST_DEVICE inline float DrawUniform(const DropoutMask& place, int64_t index,
                                            const StepCounters& counters) {
  const int64_t at = place.LogicalIndex(index, counters.micro_batch);
  return static_cast<float>(Philox(place.key, at / 4, counters.step).word[at % 4] >> 8U) * 0x1p-24F;
}

}  // namespace troupe
