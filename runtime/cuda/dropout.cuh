#pragma once

#include <cstdint>

#include "runtime/kernels/dropout_mask.h"

namespace troupe::cuda {

inline constexpr int kWordsPerDraw = 4;

// Bit i says whether dropout keeps logical index `first + i`, for i below kWordsPerDraw. That takes
// one draw when `first` is a multiple of kWordsPerDraw, and two otherwise.
__device__ __forceinline__ unsigned KeptBits(const DropoutMask& mask, int64_t first, int64_t step) {
  const auto skipped = static_cast<int>(first % kWordsPerDraw);
  unsigned bits = 0;
#pragma unroll 1
  for (int draw = 0; draw < (skipped == 0 ? 1 : 2); ++draw) {
    const RandomWords words = Philox(mask.key, first / kWordsPerDraw + draw, step);
#pragma unroll
    for (int i = 0; i < kWordsPerDraw; ++i) {
      if (words.word[i] >= mask.threshold) bits |= 1U << (draw * kWordsPerDraw + i);
    }
  }
  return bits >> skipped & ((1U << kWordsPerDraw) - 1);
}

}  // namespace troupe::cuda
