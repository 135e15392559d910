// Float32 products of 64 x 64 tiles. The threads of a block form a 16 x 16 square, and each keeps a
// 4 x 4 fragment of the result in registers. Every thread of the block makes every call.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/cuda/grid.cuh"
#include "runtime/kernels/float_pointer.h"

namespace troupe::cuda {

inline constexpr int kTile = 64;
inline constexpr int kFragment = 4;
inline constexpr int kThreadsAcross = kTile / kFragment;
static_assert(kThreadsAcross * kThreadsAcross == kBlockThreads);
// For CombineThreads: the threads whose fragments share rows.
inline constexpr int kRowThreads = kThreadsAcross - 1;

// Where this thread's fragment starts in the tile.
__device__ inline int FragmentRow() { return ThreadIndex() / kThreadsAcross * kFragment; }
__device__ inline int FragmentColumn() { return ThreadIndex() % kThreadsAcross * kFragment; }

// Calls visit(i) for each row or column of a fragment, unrolled so that it stays in registers.
template <typename Visit>
__device__ __forceinline__ void ForEachLine(Visit visit) {
#pragma unroll
  for (int i = 0; i < kFragment; ++i) visit(i);
}

template <typename Visit>
__device__ __forceinline__ void ForEachCell(Visit visit) {
  ForEachLine([&](int i) { ForEachLine([&](int j) { visit(i, j); }); });
}

struct Fragment {
  float at[kFragment][kFragment] = {};
};

// Up to kTile rows of a matrix. Whatever lies outside it reads as zero.
struct Rows {
  FloatPointer data;
  int count;
  int64_t width;
  int64_t stride;

  // `left` rows of the matrix lie at `first` and after it.
  __device__ Rows(FloatPointer first, int64_t left, int64_t width, int64_t stride)
      : data(first),
        count(static_cast<int>(std::min(int64_t{kTile}, left))),
        width(width),
        stride(stride) {}

  __device__ bool Has(int row, int64_t column) const { return row < count && column < width; }
  __device__ float Read(int row, int64_t column) const {
    return Has(row, column) ? data[row * stride + column] : 0;
  }
};

// Both factors of a product, in shared memory, indexed first by the axis that is summed. The
// padding keeps 16-byte alignment, and spreads a transposing store over the banks.
struct alignas(16) Factors {
  using SharedTile = float[kTile][kTile + kFragment];
  SharedTile left;
  SharedTile right;
};

__device__ __forceinline__ void MultiplyAdd(const Factors& factors, int depth, Fragment& sum) {
#pragma unroll 8
  for (int d = 0; d < depth; ++d) {
    const float4 left = *reinterpret_cast<const float4*>(&factors.left[d][FragmentRow()]);
    const float4 right = *reinterpret_cast<const float4*>(&factors.right[d][FragmentColumn()]);
    const float lefts[] = {left.x, left.y, left.z, left.w};
    const float rights[] = {right.x, right.y, right.z, right.w};
    ForEachCell([&](int i, int j) { sum.at[i][j] += lefts[i] * rights[j]; });
  }
}

// A warp reads 8 columns of 4 rows: whole sectors of global memory, and 32 different banks.
__device__ __forceinline__ void LoadTransposed(const Rows& rows, int64_t first_column,
                                               Factors::SharedTile& shared) {
  constexpr int kSector = 8;
#pragma unroll
  for (int first_row = 0; first_row < kTile; first_row += kBlockThreads / kSector) {
#pragma unroll
    for (int first = 0; first < kTile; first += kSector) {
      const int row = first_row + ThreadIndex() / kSector;
      const int column = first + ThreadIndex() % kSector;
      shared[column][row] = rows.Read(row, first_column + column);
    }
  }
}

// The dot product of each row of `a` with each row of `b`, at any width.
__device__ __forceinline__ Fragment RowDots(const Rows& a, const Rows& b, Factors& factors) {
  Fragment dots;
  for (int64_t first = 0; first < a.width; first += kTile) {
    __syncthreads();
    LoadTransposed(a, first, factors.left);
    LoadTransposed(b, first, factors.right);
    __syncthreads();
    MultiplyAdd(factors, static_cast<int>(std::min(int64_t{kTile}, a.width - first)), dots);
  }
  return dots;
}

// A tile's rows of a result, two tiles wide. Wider results take several panels.
class Panel {
 public:
  static constexpr int kTiles = 2;
  static constexpr int64_t CountFor(int64_t width) {
    return DivideRoundingUp(width, kTiles * kTile);
  }

  __device__ explicit Panel(int64_t index) : first_column_(index * kTiles * kTile) {}

  // Adds `weights`, or its transpose, times the panel's columns of `rows`.
  template <bool kTranspose>
  __device__ __forceinline__ void AddProduct(const Fragment& weights, const Rows& rows,
                                             Factors& factors) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int64_t first = first_column_ + tile * kTile;
      if (first >= rows.width) break;
      __syncthreads();
      if (tile == 0) StoreWeights<kTranspose>(weights, factors.left);
#pragma unroll
      for (int first_row = 0; first_row < kTile; first_row += kBlockThreads / kTile) {
        const int row = first_row + ThreadIndex() / kTile;
        const int column = ThreadIndex() % kTile;
        factors.right[row][column] = rows.Read(row, first + column);
      }
      __syncthreads();
      MultiplyAdd(factors, rows.count, sums_[tile]);
    }
  }

  // `row` is one of this thread's fragment.
  __device__ __forceinline__ void ScaleRow(int row, float factor) {
#pragma unroll
    for (Fragment& sum : sums_) ForEachLine([&](int j) { sum.at[row][j] *= factor; });
  }

  __device__ __forceinline__ void Store(const Rows& rows) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      ForEachCell([&](int i, int j) {
        const int row = FragmentRow() + i;
        const int64_t column = first_column_ + tile * kTile + FragmentColumn() + j;
        if (rows.Has(row, column)) rows.data.Set(row * rows.stride + column, sums_[tile].at[i][j]);
      });
    }
  }

 private:
  template <bool kTranspose>
  __device__ __forceinline__ static void StoreWeights(const Fragment& weights,
                                                      Factors::SharedTile& shared) {
    ForEachCell([&](int i, int j) {
      const int row = FragmentRow() + i;
      const int column = FragmentColumn() + j;
      (kTranspose ? shared[row][column] : shared[column][row]) = weights.at[i][j];
    });
  }

  int64_t first_column_;
  Fragment sums_[kTiles];
};

}  // namespace troupe::cuda
