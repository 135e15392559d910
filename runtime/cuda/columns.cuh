// Kernels in which a thread keeps to one packet of columns, and goes down the rows. What depends on
// the column alone is then worked out once, and sums of columns stay in registers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "runtime/cuda/packet.cuh"
#include "runtime/kernels/gpu_parts.h"

namespace troupe::cuda {

static_assert(ColumnTiling::kColumns == kPacket && ColumnTiling::kThreads == kBlockThreads);

// Where sums of columns go. A null one is not wanted.
struct SumTargets {
  static constexpr int kMost = 3;
  float* of[kMost] = {};
};

// A thread's share of one block.
class Strip {
 public:
  __device__ Strip(const ColumnTiling& tiling, int64_t block)
      : width_(tiling.width),
        part_(block / tiling.panels),
        size_(tiling.team),
        teams_(kBlockThreads / size_),
        team_(ThreadIndex() / size_) {
    const int64_t part_rows = DivideRoundingUp(tiling.rows, tiling.parts);
    const int64_t matrix_start = part_ / tiling.parts * tiling.rows;
    first_row_ = matrix_start + part_ % tiling.parts * part_rows;
    end_row_ = std::min(first_row_ + part_rows, matrix_start + tiling.rows);
    const int64_t first = (block % tiling.panels * size_ + ThreadIndex() % size_) * kPacket;
    columns = {first, static_cast<int>(std::clamp<int64_t>(width_ - first, 0, int64_t{kPacket}))};
  }

  // Its columns in a row, which counts through all the matrices.
  __device__ Lanes In(int64_t row) const { return {row * width_ + columns.first, columns.count}; }

  // Calls visit(lanes) for its columns in each of its rows.
  template <typename Visit>
  __device__ __forceinline__ void ForEachRow(Visit visit) const {
    if (columns.count == 0) return;
    for (int64_t row = first_row_ + team_; row < end_row_; row += teams_) visit(In(row));
  }

  // Calls visit(team) with every thread of the block. The team's task is a row.
  template <typename Visit>
  __device__ __forceinline__ void ForEachRowInTeams(Visit visit) const {
    for (int64_t turn = first_row_; turn < end_row_; turn += teams_) {
      const int64_t row = turn + team_;
      visit(Team{std::min(row, end_row_ - 1), row >= end_row_, ThreadIndex() % size_, size_,
                 size_ - 1});
    }
  }

  // Every thread of the block calls it.
  __device__ __forceinline__ void StoreSums(Packet sums, float* target) const {
    if (target == nullptr) return;
    ForEachLane(
        [&](int i) { sums.at[i] = CombineThreads<Plus>(sums.at[i], kBlockThreads - size_); });
    if (team_ == 0) In(part_).Store(sums, {target});
  }

  Lanes columns;  // It has none past the last.

 private:
  int64_t width_;
  int64_t part_;  // Counted through all the matrices.
  int size_;
  int teams_;
  int team_;
  int64_t first_row_;
  int64_t end_row_;
};

template <typename Visit>
__device__ __forceinline__ void ForEachStrip(const ColumnTiling& tiling, Visit visit) {
  ForEachBlock(tiling.blocks(), [&](int64_t block) { visit(Strip(tiling, block)); });
}

// Adds up what the parts of the rows store. That takes at most 12 MiB of workspace.
class ColumnSums {
 public:
  explicit ColumnSums(const ColumnTiling& tiling);

  const ColumnTiling& tiling() const { return tiling_; }
  // `start` launches a kernel whose strips store their sums at the targets that it is given.
  absl::Status Run(const Launch& launch, const SumTargets& results,
                   absl::FunctionRef<absl::Status(const SumTargets&)> start) const;

 private:
  ColumnTiling tiling_;
  GpuFunction<Teams, ColumnTiling, SumTargets, SumTargets> add_parts_;
};

}  // namespace troupe::cuda
