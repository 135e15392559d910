#include "job/kinds/gpu_workspace.h"

#include <algorithm>

#include "base/shape.h"

namespace troupe {
namespace {

// For alignment, semaphores and the like, whatever the shape.
constexpr double kOverheadBytes = 1 << 20;

// Sizes are multiplied as doubles, so that a job too large for any device cannot overflow them.
int64_t WithOverhead(double bytes) {
  return static_cast<int64_t>(std::min(bytes + kOverheadBytes, 0x1p56));
}

double InTiles(int64_t size, int64_t tile) { return static_cast<double>(RoundUp(size, tile)); }

}  // namespace

int64_t AttentionBackwardWorkspace(const AttentionGroup& group, int64_t groups,
                                   bool deterministic) {
  constexpr int64_t kTimeTile = 128;
  constexpr int64_t kWidthTile = 64;
  const double queries = InTiles(group.queries, kTimeTile);
  const double keys = InTiles(group.keys, kTimeTile);
  const double width = InTiles(group.width, kWidthTile);
  // The deterministic engine keeps the scores' gradient in BF16. The other adds up dq in float32,
  // with atomics.
  double head_bytes = deterministic ? 2 * queries * keys : 4 * queries * width;
  head_bytes += 4 * queries;  // The row sums of dy * y.
  // Each query head has its own dk and dv until they are summed over the group.
  if (group.heads > 1) head_bytes += 2 * keys * (width + InTiles(group.value_width, kWidthTile));
  return WithOverhead(head_bytes * static_cast<double>(group.heads) * static_cast<double>(groups));
}

int64_t ConvertingConvolutionWorkspace(double padded_bytes) {
  // Some engines hold a float32 result beside the copies.
  return WithOverhead(2 * padded_bytes);
}

}  // namespace troupe
