// The products of a mixture of experts. One kernel lists the rows of each expert, and the next
// multiplies a tile of those at a time. The grid is sized for any routes, so the host never learns
// the counts, and a step stays one CUDA graph.

#include <algorithm>

#include "base/buffer.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/ids.cuh"
#include "runtime/cuda/tile.cuh"
#include "runtime/kernels/routed_geometry.h"

namespace troupe::cuda {
namespace {

// The rows of the shard's expert e, in order, are `rows[starts[e]]` up to `rows[starts[e + 1]]`.
struct Routes {
  int32_t* starts;
  int32_t* rows;
};

// A block for each expert. Each thread takes a run of the ids, and reads it twice.
__global__ void ListRows(RoutedGeometry sizes, Ids ids, Routes routes) {
  __shared__ int32_t earlier[kBlockThreads];
  __shared__ int32_t own[kBlockThreads];
  ForEachBlock(sizes.experts, [&](int64_t expert) {
    const int64_t run = DivideRoundingUp(sizes.rows, kBlockThreads);
    const int64_t begin = ThreadIndex() * run;
    const int64_t end = std::min(begin + run, sizes.rows);
    const IdRange before = {sizes.first_expert, expert};
    __syncthreads();  // The last expert's readers are done.
    earlier[ThreadIndex()] = own[ThreadIndex()] = 0;
    for (int64_t row = begin; row < end; ++row) {
      if (before.Holds(ids[row])) ++earlier[ThreadIndex()];
      if (ids[row] == sizes.first_expert + expert) ++own[ThreadIndex()];
    }
    __syncthreads();
    int32_t next = 0;
    for (int thread = 0; thread < kBlockThreads; ++thread)
      next += earlier[thread] + (thread < ThreadIndex() ? own[thread] : 0);
    for (int64_t row = begin; row < end; ++row) {
      if (ids[row] == sizes.first_expert + expert) routes.rows[next++] = static_cast<int32_t>(row);
    }
    if (ThreadIndex() == 0 && expert == 0) routes.starts[0] = 0;
    if (ThreadIndex() == kBlockThreads - 1) routes.starts[expert + 1] = next;
  });
}

// Fills a factor with read(place along the sum, place in the tile). Neighbouring threads take
// neighbouring places along the axis that is contiguous in global memory.
template <typename Read>
__device__ __forceinline__ void Load(Factors::SharedTile& shared, bool sum_is_contiguous,
                                     Read read) {
  for (int cell = ThreadIndex(); cell < kTile * kTile; cell += kBlockThreads) {
    const int along_sum = sum_is_contiguous ? cell % kTile : cell / kTile;
    const int in_tile = sum_is_contiguous ? cell / kTile : cell % kTile;
    shared[along_sum][in_tile] = read(along_sum, in_tile);
  }
}

// Each expert's last tile of rows may be partly empty.
constexpr int64_t MostRowTiles(const RoutedGeometry& sizes) {
  return sizes.rows / kTile + sizes.experts;
}

__global__ void Forward(RoutedGeometry sizes, Routes routes, FloatPointer x, FloatPointer weights,
                        FloatPointer y) {
  __shared__ Factors factors;
  const int64_t column_tiles = DivideRoundingUp(sizes.columns, kTile);
  ForEachBlock(MostRowTiles(sizes) * column_tiles, [&](int64_t block) {
    int64_t tile = block / column_tiles;
    int64_t expert = 0;
    for (; expert < sizes.experts; ++expert) {
      const int64_t tiles =
          DivideRoundingUp(routes.starts[expert + 1] - routes.starts[expert], kTile);
      if (tile < tiles) break;
      tile -= tiles;
    }
    if (expert == sizes.experts) return;
    const int32_t* rows = routes.rows + routes.starts[expert] + tile * kTile;
    const int64_t count = routes.rows + routes.starts[expert + 1] - rows;
    const int64_t first_column = block % column_tiles * kTile;
    const FloatPointer matrix = weights + expert * sizes.depth * sizes.columns;
    Fragment sums;
    for (int64_t first = 0; first < sizes.depth; first += kTile) {
      __syncthreads();
      Load(factors.left, true, [&](int k, int row) {
        return row < count && first + k < sizes.depth ? x[rows[row] * sizes.depth + first + k] : 0;
      });
      Load(factors.right, sizes.transpose_b, [&](int k, int j) {
        const int64_t column = first_column + j;
        if (column >= sizes.columns || first + k >= sizes.depth) return 0.0F;
        return matrix[sizes.transpose_b ? column * sizes.depth + first + k
                                        : (first + k) * sizes.columns + column];
      });
      __syncthreads();
      MultiplyAdd(factors, static_cast<int>(std::min(int64_t{kTile}, sizes.depth - first)), sums);
    }
    ForEachCell([&](int i, int j) {
      const int64_t column = first_column + FragmentColumn() + j;
      if (FragmentRow() + i < count && column < sizes.columns)
        y.Set(rows[FragmentRow() + i] * sizes.columns + column, sums.at[i][j]);
    });
  });
}

constexpr int64_t MatrixTiles(const RoutedGeometry& sizes) {
  return DivideRoundingUp(sizes.depth, kTile) * DivideRoundingUp(sizes.columns, kTile);
}

// A block owns a tile of one expert's gradient, and adds that expert's rows in order.
__global__ void BackwardWeight(RoutedGeometry sizes, Routes routes, FloatPointer a, FloatPointer b,
                               FloatPointer y) {
  __shared__ Factors factors;
  const int64_t column_tiles = DivideRoundingUp(sizes.columns, kTile);
  ForEachBlock(sizes.experts * MatrixTiles(sizes), [&](int64_t block) {
    const int64_t expert = block / MatrixTiles(sizes);
    const int64_t first_line = block % MatrixTiles(sizes) / column_tiles * kTile;
    const int64_t first_column = block % column_tiles * kTile;
    Fragment sums;
    for (int64_t first = routes.starts[expert]; first < routes.starts[expert + 1]; first += kTile) {
      const auto count =
          static_cast<int>(std::min(int64_t{kTile}, routes.starts[expert + 1] - first));
      const auto load = [&](Factors::SharedTile& shared, FloatPointer tensor, int64_t width,
                            int64_t from) {
        Load(shared, false, [&](int row, int i) {
          return row < count && from + i < width
                     ? tensor[routes.rows[first + row] * width + from + i]
                     : 0;
        });
      };
      __syncthreads();
      load(factors.left, a, sizes.depth, first_line);
      load(factors.right, b, sizes.columns, first_column);
      __syncthreads();
      MultiplyAdd(factors, count, sums);
    }
    ForEachCell([&](int i, int j) {
      const int64_t line = first_line + FragmentRow() + i;
      const int64_t column = first_column + FragmentColumn() + j;
      if (line < sizes.depth && column < sizes.columns)
        y.Set((expert * sizes.depth + line) * sizes.columns + column, sums.at[i][j]);
    });
  });
}

}  // namespace

KernelOrError NewRoutedMatmul(const KernelSpec& spec) {
  const RoutedGeometry sizes(spec);
  const int64_t list_bytes = (sizes.experts + 1 + sizes.rows) * SizeOf(DType::kI32);
  if (list_bytes + kBufferAlignment > kWorkspaceBytes) {
    return Refusal("on a GPU a shard may have about ", kWorkspaceBytes / SizeOf(DType::kI32),
                   " rows, not ", sizes.rows, "; use more micro-batches");
  }
  const bool forward = spec.op.Is(ops::kRoutedMatmul);
  const GpuFunction list(ListRows);
  const GpuFunction multiply(forward ? Forward : BackwardWeight);
  const IdCheck check(spec, 2, sizes.all_experts);
  const int64_t blocks = forward ? MostRowTiles(sizes) * DivideRoundingUp(sizes.columns, kTile)
                                 : sizes.experts * MatrixTiles(sizes);
  // No block writes the rows of other shards' experts, or those with a bad id.
  const int64_t zeroed_bytes =
      forward ? sizes.rows * sizes.columns * SizeOf(spec.outputs[0].dtype) : 0;
  return KernelFrom([=, operands = FloatOperands(spec)](const Launch& launch) {
    std::span<std::byte> workspace = launch.workspace;
    TROUPE_ASSIGN_OR_RETURN(void* const scratch, TakeScratch(workspace, list_bytes));
    auto* const starts = static_cast<int32_t*>(scratch);
    const Routes routes = {starts, starts + sizes.experts + 1};
    if (forward) TROUPE_RETURN_IF_ERROR(check.Run(launch));
    TROUPE_RETURN_IF_ERROR(FillWithZeros(*launch.stream, launch.outputs[0], zeroed_bytes));
    TROUPE_RETURN_IF_ERROR(list.Start(*launch.stream, sizes.experts, sizes,
                                      {launch.inputs[2], sizes.id_dtype}, routes));
    return multiply.Start(*launch.stream, blocks, sizes, routes, operands.Input(launch, 0),
                          operands.Input(launch, 1), operands.Output(launch, 0));
  });
}

}  // namespace troupe::cuda
