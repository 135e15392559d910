// Spreads work over a grid whose size is limited. Indices have 64 bits throughout.
#pragma once

#include <cstdint>

#include "base/shape.h"
#include "runtime/cuda/launch.h"

namespace troupe::cuda {

inline constexpr int kWarpThreads = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

__device__ inline int ThreadIndex() { return static_cast<int>(threadIdx.x); }

// Calls visit(block) for each of the blocks that the launch asked for, with all of its threads.
template <typename Visit>
__device__ __forceinline__ void ForEachBlock(int64_t blocks, Visit visit) {
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) visit(block);
}

// With several loads in flight for each thread, scalar accesses fill the memory bus, and operands
// need no more than their element's alignment.
inline constexpr int kThreadElements = 4;
inline constexpr int kBlockElements = kBlockThreads * kThreadElements;

constexpr int64_t BlocksForElements(int64_t count) {
  return DivideRoundingUp(count, kBlockElements);
}

// Calls visit(i) once for each i below `count`. Neighbouring threads take neighbouring indices.
template <typename Visit>
__device__ __forceinline__ void ForEachElement(int64_t count, Visit visit) {
  ForEachBlock(BlocksForElements(count), [&](int64_t block) {
    const int64_t first = block * kBlockElements + ThreadIndex();
    if ((block + 1) * kBlockElements <= count) {
#pragma unroll
      for (int i = 0; i < kThreadElements; ++i) visit(first + i * kBlockThreads);
    } else {
#pragma unroll 1
      for (int64_t i = first; i < count; i += kBlockThreads) visit(i);
    }
  });
}

}  // namespace troupe::cuda
