#include "job/kinds/cpu_workspace.h"

#include <algorithm>

namespace troupe {

WinogradWorkspace WinogradWorkspaceOf(const ops::Convolution& convolution, int64_t samples,
                                      int64_t channels, int64_t outputs) {
  // With fewer, the transforms of x or of the weight cost more than the products save.
  constexpr int64_t kFewest = 32;
  constexpr int64_t kMostChannels = 4096;
  // Enough to pay for packing the weight, and few enough for the last-level cache.
  constexpr int64_t kMostTiles = 384;
  const auto& [size, stride, padding, dilation] = convolution.window;
  if (!convolution.channels_last || convolution.groups != 1 || size != Shape{3, 3} ||
      stride != Shape{1, 1} || dilation != Shape{1, 1} || std::ranges::max(padding) > 2 ||
      std::min(channels, outputs) < kFewest || std::max(channels, outputs) > kMostChannels) {
    return {};
  }
  const int64_t tiles = samples * DivideRoundingUp(convolution.image[0], 2) *
                        DivideRoundingUp(convolution.image[1], 2);
  return {.weight_bytes = 4 * kWinogradTerms * (channels * outputs + 3 * kWinogradGap),
          .tile_bytes = 4 * kWinogradTerms * (channels + outputs),
          .tiles = tiles < kFewest ? 0 : std::min(tiles, kMostTiles)};
}

}  // namespace troupe
