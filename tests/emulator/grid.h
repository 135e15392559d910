// Runs a kernel's grid: one block at a time, with a fiber for each of its threads.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstdint>
#include <functional>
#include <source_location>

#include "tests/emulator/settings.h"

namespace troupe::emulator {

inline constexpr int kWarpSize = 32;
inline constexpr int kMostBlockThreads = 256;

// Where the thread that is running stands.
struct Coordinates {
  uint3 thread = {};
  uint3 block = {};
  uint3 blocks = {};
};
// Only the GPUs' thread uses it. Kernels read it so often that it cannot be behind a call.
[[gnu::visibility("hidden")]] inline Coordinates coordinates;

// Each warp runs as far ahead of the others as barriers allow, and each thread as far ahead of its
// warp as shuffles allow, so that a missing barrier gives wrong results under some order.
void RunGrid(const std::function<void()>& kernel, int64_t blocks, int threads,
             const Settings& settings);

// For a kernel's threads. All of a block must reach the same barrier.
void BlockBarrier(std::source_location place);
// All of a warp must reach the same exchange. Gives each lane's value.
const uint64_t* WarpExchange(unsigned mask, uint64_t value, std::source_location place);

}  // namespace troupe::emulator
