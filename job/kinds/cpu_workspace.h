// What a CPU's kernels ask the plan for, beside the workspace that all of them share.
#pragma once

#include <cstdint>

#include "job/kinds/images.h"

namespace troupe {

// Winograd's method takes tiles of 2 x 2 pixels of y, and has this many terms for each.
inline constexpr int64_t kWinogradTerms = 16;
// The floats between one term's matrix and the next, which keep them in different cache sets.
inline constexpr int64_t kWinogradGap = 16;

struct WinogradWorkspace {
  int64_t weight_bytes = 0;  // With all the gaps.
  int64_t tile_bytes = 0;
  int64_t tiles = 0;  // How many it is best to take at once. 0 where the method does not pay.

  int64_t bytes() const { return tiles == 0 ? 0 : weight_bytes + tiles * tile_bytes; }
};

// For a shard whose x has so many samples and channels, and whose y so many channels.
WinogradWorkspace WinogradWorkspaceOf(const ops::Convolution& convolution, int64_t samples,
                                      int64_t channels, int64_t outputs);

// A routed product collects an expert's rows, each with its number and its result.
constexpr int64_t RoutedRowBytes(int64_t depth, int64_t columns) {
  return 8 + 4 * (depth + columns);
}

}  // namespace troupe
