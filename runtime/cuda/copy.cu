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

// Where a copy's two ends lie. That may depend on the micro-batch, which only the GPU knows.
template <typename T>
struct Ends {
  const T* input;
  T* output;
  StridedCopy::End from;
  StridedCopy::End to;
  const StepCounters* counters;

  __device__ const T* From() const { return input + from.OffsetAt(counters); }
  __device__ T* To() const { return output + to.OffsetAt(counters); }

  // In every micro-batch.
  bool AreAligned(int64_t bytes) const {
    return IsAligned(input + from.offset, bytes) && IsAligned(output + to.offset, bytes) &&
           (from.micro_batch_stride | to.micro_batch_stride) * sizeof(T) % bytes == 0;
  }
};

// The loop counts in units of Moved.
template <typename T, typename Moved>
__global__ void CopyElements(Loop loop, Ends<T> ends) {
  const auto* __restrict__ from = reinterpret_cast<const Moved*>(ends.From());
  auto* __restrict__ to = reinterpret_cast<Moved*>(ends.To());
  ForEachElement(loop.count, [&](int64_t i) {
    const Loop::Offsets at = loop.At(i);
    to[at.of[kTo]] = from[at.of[kFrom]];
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
__global__ void CopyTiles(Transposition plan, Ends<T> ends) {
  __shared__ T tile[kWarpThreads][kWarpThreads + 1];  // The padding spreads a column over banks.
  constexpr int kWarps = kBlockThreads / kWarpThreads;
  const int lane = ThreadIndex() % kWarpThreads;
  const int warp = ThreadIndex() / kWarpThreads;
  ForEachBlock(plan.tiles(), [&](int64_t index) {
    const int64_t column = index % plan.tiles_across() * kWarpThreads;
    const int64_t row = index / plan.tiles_across() % plan.tiles_down() * kWarpThreads;
    const Loop::Offsets at = plan.matrices.At(index / plan.tiles_across() / plan.tiles_down());
    const T* __restrict__ input = ends.From() + at.of[kFrom];
    T* __restrict__ output = ends.To() + at.of[kTo];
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
std::optional<Loop> InVectors(Loop loop, int64_t factor) {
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
  const GpuFunction copy_elements(CopyElements<T, T>);
  const GpuFunction copy_vectors(CopyElements<T, uint4>);
  const GpuFunction copy_tiles(CopyTiles<T>);
  const Loop& loop = copy.loop;
  const bool fixed = copy.from.micro_batch_stride == 0 && copy.to.micro_batch_stride == 0;
  const bool dense = loop.axes == 1 && loop.inner_stride(kFrom) == 1 && loop.inner_stride(kTo) == 1;
  const std::optional<Loop> vectors = InVectors(loop, sizeof(uint4) / sizeof(T));
  const std::optional<Transposition> tiles = AsTransposition(loop);
  return KernelFrom([=](const Launch& launch) {
    Stream& stream = *launch.stream;
    const Ends<T> ends = {launch.Input<T>(copy.from.operand), launch.Output<T>(copy.to.operand),
                          copy.from, copy.to, launch.counters};
    if (dense && fixed) {
      return stream.Copy(ends.output + copy.to.offset, ends.input + copy.from.offset,
                         copy.loop.count * sizeof(T));
    }
    if (tiles) return copy_tiles.Start(stream, tiles->tiles(), *tiles, ends);
    if (vectors && ends.AreAligned(sizeof(uint4))) {
      return copy_vectors.Start(stream, BlocksForElements(vectors->count), *vectors, ends);
    }
    return copy_elements.Start(stream, BlocksForElements(copy.loop.count), copy.loop, ends);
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
