// Arithmetic on buffers that hold one piece for each member of a group.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>

#include "base/dtype.h"

namespace troupe {

// Splits `count` into pieces whose sizes differ by at most one.
inline void SplitEvenly(int64_t count, std::span<int64_t> counts) {
  const int64_t pieces = std::ssize(counts);
  for (int64_t piece = 0; piece < pieces; ++piece) {
    counts[piece] = count / pieces + (piece < count % pieces ? 1 : 0);
  }
}

inline int64_t Total(std::span<const int64_t> counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

inline const void* ElementAt(const void* buffer, int64_t index, DType dtype) {
  return static_cast<const std::byte*>(buffer) + index * SizeOf(dtype);
}

inline void* ElementAt(void* buffer, int64_t index, DType dtype) {
  return static_cast<std::byte*>(buffer) + index * SizeOf(dtype);
}

}  // namespace troupe
