#include <algorithm>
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

  // Whether runs of so many elements always move together.
  bool HasRunsOf(int64_t length) const {
    int64_t sizes = rows | columns | input_column_stride | output_row_stride;
    for (int axis = 0; axis < matrices.axes; ++axis) {
      if (matrices.shape[axis] > 1)
        sizes |= matrices.strides[kFrom][axis] | matrices.strides[kTo][axis];
    }
    return sizes % length == 0;
  }
  constexpr int64_t TilesOf(int side) const {
    return matrices.count * DivideRoundingUp(rows, side) * DivideRoundingUp(columns, side);
  }
};

constexpr int TileSide(int run) { return run == 1 ? kWarpThreads : 2 * kWarpThreads; }

// Turns square tiles in shared memory, so that both the reads and the writes are coalesced. A
// thread reads and writes kRun elements at a time.
template <typename T, int kRun>
__global__ void CopyTiles(Transposition plan, Ends<T> ends) {
  constexpr int kSide = TileSide(kRun);
  constexpr int kLineThreads = kSide / kRun;
  struct alignas(sizeof(T) * kRun) Run {
    T at[kRun];
  };
  __shared__ T tile[kSide][kSide + 1];  // The padding spreads a column over banks.
  const int along = ThreadIndex() % kLineThreads * kRun;
  const int64_t across = DivideRoundingUp(plan.columns, kSide);
  const int64_t down = DivideRoundingUp(plan.rows, kSide);
  ForEachBlock(plan.TilesOf(kSide), [&](int64_t index) {
    const int64_t column = index % across * kSide;
    const int64_t row = index / across % down * kSide;
    const auto rows = static_cast<int>(std::min(int64_t{kSide}, plan.rows - row));
    const auto columns = static_cast<int>(std::min(int64_t{kSide}, plan.columns - column));
    const Loop::Offsets at = plan.matrices.At(index / across / down);
    const T* input = ends.From() + at.of[kFrom] + column * plan.input_column_stride + row + along;
    T* output = ends.To() + at.of[kTo] + row * plan.output_row_stride + column + along;
    const int first = ThreadIndex() / kLineThreads;
    for (int line = first; line < columns && along < rows; line += kBlockThreads / kLineThreads) {
      const Run run = *reinterpret_cast<const Run*>(input + line * plan.input_column_stride);
#pragma unroll
      for (int i = 0; i < kRun; ++i) tile[line][along + i] = run.at[i];
    }
    __syncthreads();
    for (int line = first; line < rows && along < columns; line += kBlockThreads / kLineThreads) {
      Run run;
#pragma unroll
      for (int i = 0; i < kRun; ++i) run.at[i] = tile[along + i][line];
      *reinterpret_cast<Run*>(output + line * plan.output_row_stride) = run;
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
  constexpr int kRun = sizeof(uint4) / sizeof(T);
  const GpuFunction copy_tiles(CopyTiles<T, 1>);
  const GpuFunction copy_wide_tiles(CopyTiles<T, kRun>);
  const Loop& loop = copy.loop;
  const std::optional<Loop> vectors = InVectors(loop, kRun);
  const std::optional<Transposition> tiles = AsTransposition(loop);
  return KernelFrom([=](const Launch& launch) {
    Stream& stream = *launch.stream;
    const Ends<T> ends = {launch.Input<T>(copy.from.operand), launch.Output<T>(copy.to.operand),
                          copy.from, copy.to, launch.counters};
    if (copy.is_plain()) {
      return stream.Copy(ends.output + copy.to.offset, ends.input + copy.from.offset,
                         copy.loop.count * sizeof(T));
    }
    if (tiles && tiles->HasRunsOf(kRun) && ends.AreAligned(sizeof(uint4)))
      return copy_wide_tiles.Start(stream, tiles->TilesOf(TileSide(kRun)), *tiles, ends);
    if (tiles) return copy_tiles.Start(stream, tiles->TilesOf(TileSide(1)), *tiles, ends);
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
