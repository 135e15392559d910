#include <optional>
#include <utility>
#include <vector>

#include "runtime/cuda/element_types.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/grid.cuh"
#include "runtime/kernels/strided_copy.h"

namespace troupe::cuda {
namespace {

using Loop = StridedLoop<2>;
constexpr int kFrom = StridedCopy::kFrom;
constexpr int kTo = StridedCopy::kTo;

template <typename T>
__global__ void CopyElements(Loop loop, const void* __restrict__ from, void* __restrict__ to) {
  ForEachElement(loop.count, [&](int64_t i) {
    const Loop::Offsets at = loop.At(i);
    static_cast<T*>(to)[at.of[kTo]] = static_cast<const T*>(from)[at.of[kFrom]];
  });
}

// A copy whose input runs along rows, and whose output along columns.
struct Transposition {
  Loop matrices;
  int64_t rows;
  int64_t columns;
  int64_t input_column_stride;
  int64_t output_row_stride;

  constexpr int64_t tiles_down() const { return DivideRoundingUp(rows, kWarpThreads); }
  constexpr int64_t tiles_across() const { return DivideRoundingUp(columns, kWarpThreads); }
  constexpr int64_t tiles() const { return matrices.count * tiles_down() * tiles_across(); }
};

// Turns square tiles in shared memory, so that both the reads and the writes are coalesced.
template <typename T>
__global__ void CopyTiles(Transposition plan, const void* __restrict__ from,
                          void* __restrict__ to) {
  __shared__ T tile[kWarpThreads][kWarpThreads + 1];  // The padding spreads a column over banks.
  constexpr int kWarps = kBlockThreads / kWarpThreads;
  const int lane = ThreadIndex() % kWarpThreads;
  const int warp = ThreadIndex() / kWarpThreads;
  ForEachBlock(plan.tiles(), [&](int64_t index) {
    const int64_t column = index % plan.tiles_across() * kWarpThreads;
    const int64_t row = index / plan.tiles_across() % plan.tiles_down() * kWarpThreads;
    const Loop::Offsets at = plan.matrices.At(index / plan.tiles_across() / plan.tiles_down());
    const T* input = static_cast<const T*>(from) + at.of[kFrom];
    T* output = static_cast<T*>(to) + at.of[kTo];
#pragma unroll
    for (int first = 0; first < kWarpThreads; first += kWarps) {
      const int i = first + warp;
      if (column + i < plan.columns && row + lane < plan.rows) {
        tile[i][lane] = input[(column + i) * plan.input_column_stride + row + lane];
      }
    }
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kWarpThreads; first += kWarps) {
      const int i = first + warp;
      if (row + i < plan.rows && column + lane < plan.columns) {
        output[(row + i) * plan.output_row_stride + column + lane] = tile[lane][i];
      }
    }
    __syncthreads();
  });
}

std::optional<Transposition> AsTransposition(const Loop& loop) {
  constexpr int64_t kShortestSide = 8;  // Thinner tiles would be mostly empty.
  if (loop.inner_stride(kTo) != 1 || loop.inner_size() < kShortestSide) return std::nullopt;
  for (int axis = 0; axis < loop.axes - 1; ++axis) {
    if (loop.strides[kFrom][axis] != 1 || loop.shape[axis] < kShortestSide) continue;
    Transposition plan = {loop, loop.shape[axis], loop.inner_size(), loop.inner_stride(kFrom),
                          loop.strides[kTo][axis]};
    plan.matrices.count /= plan.rows * plan.columns;
    plan.matrices.shape[axis] = 1;
    plan.matrices.shape[loop.axes - 1] = 1;
    return plan;
  }
  return std::nullopt;
}

// The same copy with `factor` neighbours as one element, if they always move together.
std::optional<Loop> FromBF16(Loop loop, int64_t factor) {
  if (loop.inner_size() % factor != 0) return std::nullopt;
  for (const int side : {kFrom, kTo}) {
    if (loop.inner_stride(side) != 1) return std::nullopt;
    for (int axis = 0; axis < loop.axes - 1; ++axis) {
      if (loop.strides[side][axis] % factor != 0) return std::nullopt;
      loop.strides[side][axis] /= factor;
    }
  }
  loop.shape[loop.axes - 1] /= factor;
  loop.count /= factor;
  return loop;
}

// T is an integer of the elements' size.
template <typename T>
std::unique_ptr<Kernel> NewOneCopy(const StridedCopy& copy) {
  const GpuFunction copy_elements(CopyElements<T>);
  const GpuFunction copy_vectors(CopyElements<uint4>);
  const GpuFunction copy_tiles(CopyTiles<T>);
  const Loop& loop = copy.loop;
  const bool dense = loop.axes == 1 && loop.inner_stride(kFrom) == 1 && loop.inner_stride(kTo) == 1;
  const std::optional<Loop> vectors = FromBF16(loop, sizeof(uint4) / sizeof(T));
  const std::optional<Transposition> tiles = AsTransposition(loop);
  return KernelFrom([=](const Launch& launch) {
    Stream& stream = *launch.stream;
    const T* from = launch.Input<T>(copy.from.operand) + copy.from.OffsetAt(launch.micro_batch);
    T* to = launch.Output<T>(copy.to.operand) + copy.to.OffsetAt(launch.micro_batch);
    if (dense) return stream.Copy(to, from, copy.loop.count * sizeof(T));
    if (tiles) return copy_tiles.Start(stream, tiles->tiles(), *tiles, from, to);
    if (vectors && IsAligned(from, sizeof(uint4)) && IsAligned(to, sizeof(uint4))) {
      return copy_vectors.Start(stream, BlocksForElements(vectors->count), *vectors, from, to);
    }
    return copy_elements.Start(stream, BlocksForElements(copy.loop.count), copy.loop, from, to);
  });
}

KernelOrError NewCopies(const CopyPlan& plan) {
  std::vector<std::unique_ptr<Kernel>> copies;
  for (const StridedCopy& copy : plan.copies) {
    copies.push_back(WithBitsType(copy.element_bytes,
                                  [&](auto bits) { return NewOneCopy<decltype(bits)>(copy); }));
  }
  return KernelFrom([zeroed = plan.zeroed_bytes, copies = std::move(copies)](const Launch& launch) {
    for (size_t i = 0; i < zeroed.size(); ++i) {
      TROUPE_RETURN_IF_ERROR(FillWithZeros(*launch.stream, launch.outputs[i], zeroed[i]));
    }
    for (const auto& copy : copies) TROUPE_RETURN_IF_ERROR(copy->Run(launch));
    return absl::OkStatus();
  });
}

}  // namespace

void AddCopyKernels(KernelTable& table) { AddCopyKinds(table, NewCopies); }

}  // namespace troupe::cuda
