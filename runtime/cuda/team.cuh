// Threads that work together on a row, and combine their results in a fixed order.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "runtime/cuda/grid.cuh"

namespace troupe::cuda {

struct Plus {
  template <typename T>
  static constexpr T kIdentity = 0;

  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// NaN wins.
struct Larger {
  template <typename T>
  static constexpr T kIdentity =
      std::numeric_limits<T>::has_infinity ? -std::numeric_limits<T>::infinity()
                                           : std::numeric_limits<T>::lowest();

  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
};

// Gives each thread the combination over the threads whose indices differ from its own only in the
// bits of `mask`. Every thread of the block calls it, with the same mask.
template <typename Combine, typename T>
__device__ __forceinline__ T CombineThreads(T value, int mask) {
#pragma unroll
  for (int bit = 1; bit < kWarpThreads; bit *= 2) {
    if ((mask & bit) != 0) value = Combine()(value, __shfl_xor_sync(kWholeWarp, value, bit));
  }
  const int warp_mask = mask & -kWarpThreads;
  if (warp_mask == 0) return value;

  __shared__ T values[kBlockThreads];
  __syncthreads();  // The last call's readers are done.
  values[ThreadIndex()] = value;
  __syncthreads();
  const int first = ThreadIndex() & ~warp_mask;
  value = values[first];
#pragma unroll
  for (int offset = kWarpThreads; offset < kBlockThreads; offset += kWarpThreads) {
    if ((offset & ~warp_mask) == 0) value = Combine()(value, values[first + offset]);
  }
  return value;
}

// A thread's view of its team. The last block may have teams to spare. Those still take part in
// Sum and Max, and see a valid task, but have no indices and no leader.
struct Team {
  int64_t task;
  bool spare;
  int member;
  int size;
  int mask;

  __device__ bool leads() const { return member == 0 && !spare; }

  // Shares the indices below `length` among the members.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(int64_t length, Visit visit) const {
    if (spare) return;
#pragma unroll 4
    for (int64_t i = member; i < length; i += size) visit(i);
  }

  template <typename T>
  __device__ __forceinline__ T Sum(T value) const {
    return CombineThreads<Plus>(value, mask);
  }
  __device__ __forceinline__ float Max(float value) const {
    return CombineThreads<Larger>(value, mask);
  }
};

// Divides blocks into equal teams, one for each task. The division depends on shapes alone, so
// results are the same on every GPU.
class Teams {
 public:
  // For tasks whose `length` elements are next to each other: a team's threads are neighbours.
  static Teams ForRows(int64_t tasks, int64_t length) {
    constexpr int kElementsPerMember = 32;
    const int size = std::max(PowerOfTwo(length, kWarpThreads),
                              PowerOfTwo(length / kElementsPerMember, kBlockThreads));
    return {tasks, size, false};
  }

  // For tasks that lie side by side: neighbouring threads are in different teams.
  static Teams ForColumns(int64_t tasks, int64_t length) {
    constexpr int kElementsPerMember = 8;
    const int largest = kBlockThreads / PowerOfTwo(tasks, kWarpThreads);
    return {tasks, PowerOfTwo(length / kElementsPerMember, largest), true};
  }

  // The same teams for more or fewer tasks.
  Teams WithTasks(int64_t tasks) const { return {tasks, size_, interleaved_}; }

  int size() const { return size_; }
  constexpr int64_t blocks() const { return blocks_; }

  // Calls visit(team) with every thread of each block.
  template <typename Visit>
  __device__ __forceinline__ void ForEachTask(Visit visit) const {
    const int per_block = kBlockThreads / size_;
    const int team = interleaved_ ? ThreadIndex() % per_block : ThreadIndex() / size_;
    const int member = interleaved_ ? ThreadIndex() / per_block : ThreadIndex() % size_;
    const int mask = (size_ - 1) * (interleaved_ ? per_block : 1);
    ForEachBlock(blocks_, [&](int64_t block) {
      const int64_t task = block * per_block + team;
      visit(Team{task < tasks_ ? task : tasks_ - 1, task >= tasks_, member, size_, mask});
    });
  }

 private:
  Teams(int64_t tasks, int size, bool interleaved)
      : tasks_(tasks),
        blocks_(DivideRoundingUp(tasks, kBlockThreads / size)),
        size_(size),
        interleaved_(interleaved) {}

  // The first that is at least `value`, but at most `limit`.
  static int PowerOfTwo(int64_t value, int limit) {
    return static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(value, limit)));
  }

  int64_t tasks_;
  int64_t blocks_;
  int size_;
  bool interleaved_;
};

}  // namespace troupe::cuda
