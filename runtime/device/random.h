// Counter-based random numbers. A draw is a pure function of where and when it is used, so it is
// the same in every layout, on every device, and when it is drawn again for the backward pass.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TROUPE_HOST_DEVICE __host__ __device__
#else
#define TROUPE_HOST_DEVICE
#endif

namespace troupe {

struct RandomWords {
  uint32_t word[4];  // NOLINT(modernize-avoid-c-arrays): std::array is not usable in device code.
};

// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011), with the
// counter (low, high). `key` comes from the job's seed and a tensor's name, `high` is the step, and
// the element at logical index i takes word i % 4 of block low = i / 4.
TROUPE_HOST_DEVICE constexpr RandomWords Philox(uint64_t key, uint64_t low, uint64_t high) {
  RandomWords state = {{static_cast<uint32_t>(low), static_cast<uint32_t>(low >> 32U),
                        static_cast<uint32_t>(high), static_cast<uint32_t>(high >> 32U)}};
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32U);
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * state.word[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * state.word[2];
    state = {{static_cast<uint32_t>(second >> 32U) ^ state.word[1] ^ key_low,
              static_cast<uint32_t>(second),
              static_cast<uint32_t>(first >> 32U) ^ state.word[3] ^ key_high,
              static_cast<uint32_t>(first)}};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return state;
}

// Dropout drops an element whose word is below this. `rate` is in [0, 1).
constexpr uint32_t DropThreshold(double rate) { return static_cast<uint32_t>(rate * 0x1p32); }

}  // namespace troupe
