// Eight neighbouring floats in a thread's registers. That is one 16-byte access of BF16,
// without which kernels that only stream memory would leave much of the bus idle.
#pragma once

#include <cuda_bf16.h>

#include <algorithm>
#include <cstdint>

#include "runtime/cuda/team.cuh"
#include "runtime/kernels/float_pointer.h"

namespace troupe::cuda {

inline constexpr int kPacket = 8;

struct Packet {
  float at[kPacket] = {};
};

// Calls visit(i) for each element of a packet, unrolled so that it stays in registers.
template <typename Visit>
__device__ __forceinline__ void ForEachLane(Visit visit) {
#pragma unroll
  for (int i = 0; i < kPacket; ++i) visit(i);
}

__device__ __forceinline__ float SumOf(const Packet& packet) {
  float sum = 0;
  ForEachLane([&](int i) { sum += packet.at[i]; });
  return sum;
}

// `count` elements from `first`: a whole packet, or the tail of a row. Results never depend on
// which way they are read.
struct Lanes {
  int64_t first;
  int count;

  // Lanes past the end read as `filler`.
  __device__ __forceinline__ Packet Load(FloatPointer array, float filler = 0) const {
    const FloatPointer from = array + first;
    Packet packet;
    if (!IsVector(from)) {
      ForEachLane([&](int i) { packet.at[i] = i < count ? from[i] : filler; });
    } else if (from.is_bf16) {
      const uint4 pairs = *static_cast<const uint4*>(from.data);
      const uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
      ForEachLane([&](int i) {
        packet.at[i] = __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
      });
    } else {
      const float4 low = static_cast<const float4*>(from.data)[0];
      const float4 high = static_cast<const float4*>(from.data)[1];
      packet = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    return packet;
  }
  __device__ __forceinline__ Packet Load(const float* array) const {
    return Load(FloatPointer{const_cast<float*>(array)});
  }

  __device__ __forceinline__ void Store(const Packet& packet, FloatPointer array) const {
    const FloatPointer to = array + first;
    const float* at = packet.at;
    if (!IsVector(to)) {
      ForEachLane([&](int i) {
        if (i < count) to.Set(i, at[i]);
      });
    } else if (to.is_bf16) {
      *static_cast<uint4*>(to.data) = {Pair(at[0], at[1]), Pair(at[2], at[3]), Pair(at[4], at[5]),
                                       Pair(at[6], at[7])};
    } else {
      static_cast<float4*>(to.data)[0] = {at[0], at[1], at[2], at[3]};
      static_cast<float4*>(to.data)[1] = {at[4], at[5], at[6], at[7]};
    }
  }

 private:
  __device__ bool IsVector(FloatPointer start) const {
    return count == kPacket && reinterpret_cast<uintptr_t>(start.data) % sizeof(uint4) == 0;
  }
  __device__ static uint32_t Pair(float low, float high) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | uint32_t{pair.y} << 16;
  }
};

__device__ __forceinline__ Lanes PacketOf(int64_t index, int64_t length) {
  return {index * kPacket, static_cast<int>(std::min(int64_t{kPacket}, length - index * kPacket))};
}

constexpr int64_t BlocksForPackets(int64_t count) {
  return DivideRoundingUp(count, kPacket * kBlockThreads);
}

// Gives each thread of those blocks one packet of `count` elements.
template <typename Visit>
__device__ __forceinline__ void ForEachPacket(int64_t count, Visit visit) {
  ForEachBlock(BlocksForPackets(count), [&](int64_t block) {
    const int64_t packet = block * kBlockThreads + ThreadIndex();
    if (packet * kPacket < count) visit(PacketOf(packet, count));
  });
}

// Shares the packets of a row among a team. A member always gets the same ones, so it may read
// back what it wrote.
template <typename Visit>
__device__ __forceinline__ void ForEachPacket(const Team& team, int64_t length, Visit visit) {
  if (team.spare) return;
#pragma unroll 1
  for (int64_t index = team.member; index * kPacket < length; index += team.size) {
    visit(PacketOf(index, length));
  }
}

}  // namespace troupe::cuda
