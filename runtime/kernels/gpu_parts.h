// How a GPU's kernels cut their work. It depends on shapes alone, so results are the same on every
// GPU, and a plan can count their launches.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "base/shape.h"
#include "runtime/kernels/reduction.h"

namespace troupe {

// A batch of products may lie along a grid axis of at most 65,535 blocks.
inline constexpr int64_t kLongestGpuBatch = 1 << 15;
// Whose squares one launch adds up, since a model has hundreds and most are small.
inline constexpr int kTensorsInGpuLaunch = 64;

// Which way the memory of a reduction's terms runs.
enum class Adjacent : uint8_t { kTerms, kOutputs };

// When the outputs are too few to fill a GPU, their terms are cut into parts, and a second launch
// reduces the parts' results.
constexpr int64_t ReductionParts(int64_t outputs, int64_t terms, Adjacent adjacent) {
  constexpr int64_t kEnoughBlocks = 1024;
  const bool along_terms = adjacent == Adjacent::kTerms;
  const int64_t blocks =
      std::max<int64_t>(1, along_terms ? outputs : DivideRoundingUp(outputs, 32));
  return std::max<int64_t>(1, std::min(kEnoughBlocks / blocks, terms / (along_terms ? 1024 : 128)));
}

// Dense matrices in which a thread keeps to eight neighbouring columns. A team of threads spans a
// panel of columns, and a block's teams take turns at one part of the rows.
struct ColumnTiling {
  static constexpr int kColumns = 8;
  static constexpr int kThreads = 256;

  // `whole_rows`: teams are as wide as they can be, for a kernel that also sums along rows.
  ColumnTiling(int64_t matrices, int64_t rows, int64_t width, bool whole_rows = false)
      : matrices(matrices), rows(rows), width(width) {
    constexpr int64_t kEnoughBlocks = 512;
    constexpr int64_t kFewestTurns = 8;
    const int64_t members = DivideRoundingUp(width, kColumns);
    team = static_cast<int>(
        std::bit_ceil<uint64_t>(std::min<int64_t>(members, whole_rows ? kThreads : 32)));
    panels = DivideRoundingUp(members, team);
    parts = std::max<int64_t>(1, std::min(kEnoughBlocks / std::max<int64_t>(1, matrices * panels),
                                          rows / (kThreads / team * kFewestTurns)));
  }
  // A tensor as rows of its last axis.
  static ColumnTiling Of(const Shape& shape, bool whole_rows = false) {
    const AxisSplit split = SplitAtLastAxis(shape);
    return {1, split.outer, split.size, whole_rows};
  }
  // Unset unless the reduction is down the columns of such matrices.
  static std::optional<ColumnTiling> Of(const Reduction& reduction) {
    const int64_t width = reduction.kept.inner_size();
    if (reduction.reduced.count == 0 || reduction.reduced.axes > 1 || reduction.kept.count == 0 ||
        reduction.ReducesInnermost() || reduction.kept.axes > 2 || width < kColumns) {
      return std::nullopt;
    }
    return ColumnTiling(reduction.kept.count / width, reduction.reduced.count, width);
  }

  constexpr int64_t blocks() const { return matrices * parts * panels; }

  int64_t matrices;
  int64_t rows;
  int64_t width;
  int team;
  int64_t panels;
  int64_t parts;  // With more than one, sums take a second launch.
};

// Whether each output's terms are one run in memory, which a thread then reads eight at a time.
inline bool ReducesRuns(const Reduction& reduction) {
  return reduction.reduced.axes == 1 && reduction.reduced.inner_stride(0) == 1 &&
         reduction.reduced.count >= ColumnTiling::kColumns;
}

}  // namespace troupe
