// What nvcc gives a .cu file. With this in front, the file compiles as plain C++.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>
#include <math.h>  // CUDA has these functions outside std.

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <source_location>
#include <tuple>
#include <utility>

#include "tests/emulator/grid.h"

namespace troupe::emulator {

// Copies a launch's arguments, and gives what each of its threads runs.
using KernelBinder = std::function<std::function<void()>(void** arguments)>;
void LoadKernel(const void* function, const KernelBinder& binder);

template <typename... Parameters, size_t... Indices>
std::function<void()> BindKernel(void (*function)(Parameters...), void** arguments,
                                 std::index_sequence<Indices...> /*indices*/) {
  static_assert((0 + ... + sizeof(Parameters)) <= 4096, "a kernel has 4 KiB for its parameters");
  return [function, copies = std::tuple(*static_cast<Parameters*>(arguments[Indices])...)] {
    std::apply(function, copies);
  };
}

}  // namespace troupe::emulator

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

// NVIDIA's headers leave __global__ and __device__ empty outside nvcc.
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#undef __forceinline__
#define __shared__ static  // Blocks run one at a time.
#define __launch_bounds__(...)
#define __grid_constant__
#define __forceinline__ inline

inline constexpr const uint3& threadIdx = troupe::emulator::coordinates.thread;
inline constexpr const uint3& blockIdx = troupe::emulator::coordinates.block;
inline constexpr const uint3& gridDim = troupe::emulator::coordinates.blocks;

inline void __syncthreads(std::source_location place = std::source_location::current()) {
  troupe::emulator::BlockBarrier(place);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask,
                  std::source_location place = std::source_location::current()) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  const uint64_t* lanes = troupe::emulator::WarpExchange(mask, bits, place);
  std::memcpy(&value, &lanes[(threadIdx.x % troupe::emulator::kWarpSize) ^ lane_mask], sizeof(T));
  return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote,
                              std::source_location place = std::source_location::current()) {
  const uint64_t* votes = troupe::emulator::WarpExchange(mask, vote ? 1 : 0, place);
  unsigned bits = 0;
  for (int lane = 0; lane < troupe::emulator::kWarpSize; ++lane) bits |= votes[lane] << lane;
  return bits;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
// A macro, because newer C libraries declare a function of this name.
#define rsqrtf(x) (1 / std::sqrt(static_cast<float>(x)))

// Threads change only at barriers and shuffles, so nothing can come between the read and the write.
template <typename T>
T atomicAdd(T* total, T term) {
  return std::exchange(*total, *total + term);
}

// This is how a kernel is loaded, and the one place where its parameters' types are known.
template <typename... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*function)(Parameters...)) {
  *attributes = {};
  troupe::emulator::LoadKernel(reinterpret_cast<const void*>(function), [=](void** arguments) {
    return troupe::emulator::BindKernel(function, arguments,
                                        std::index_sequence_for<Parameters...>());
  });
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming)
