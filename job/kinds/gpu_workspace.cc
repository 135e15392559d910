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

AttentionStaging AttentionStaging::For(const ops::Attention& attention, const Shape& bias_shape,
                                       bool shifted) {
  const auto own_has = [&](int axis) {
    return attention.dscores || (attention.bias && bias_shape[axis] != 1);
  };
  // cuDNN's window cannot start to the right of the diagonal.
  const bool window = attention.window_left && shifted;
  const bool masks = attention.key_mask || attention.segment_ids;
  return {.bias = attention.bias || masks || window,
          .bias_has_samples = own_has(0) || masks,
          .bias_has_heads = own_has(1),
          .bias_has_queries = own_has(2) || attention.segment_ids || window,
          .bias_has_window = window,
          .dropout = attention.dropout > 0,
          .dscores = static_cast<bool>(attention.dscores)};
}

int64_t AttentionStaging::Bytes(int64_t samples, int64_t heads, int64_t queries,
                                int64_t keys) const {
  constexpr double kAlignmentBytes = 4096;  // Enough for all five tensors.
  const auto size = [](bool has_axis, int64_t length) { return InTiles(has_axis ? length : 1, 1); };
  const double rows = size(true, samples) * size(true, heads) * size(true, queries);
  double staged_rows = (dropout ? rows : 0) + (dscores ? rows : 0);
  if (bias) {
    staged_rows += size(bias_has_samples, samples) * size(bias_has_heads, heads) *
                   size(bias_has_queries, queries);
  }
  // The log-sum-exp and two lengths for each sample are staged too.
  const double bytes = 2 * staged_rows * InTiles(keys, kStagedKeys) + 4 * rows +
                       8 * size(true, samples) + kAlignmentBytes;
  return static_cast<int64_t>(std::min(bytes, 0x1p56));
}

int64_t ConvertingConvolutionWorkspace(double padded_bytes) {
  // Some engines hold a float32 result beside the copies.
  return WithOverhead(2 * padded_bytes);
}

}  // namespace troupe
