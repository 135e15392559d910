// Dropout's random draws, a vector of Philox blocks at a time.

#include <algorithm>
#include <array>
#include <cstdint>

#include "runtime/kernels/dropout_mask.h"

// Highway includes this file once for each instruction set, and flips the guard in between.
#if defined(TROUPE_RUNTIME_CPU_DROPOUT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TROUPE_RUNTIME_CPU_DROPOUT_INL_H
#undef TROUPE_RUNTIME_CPU_DROPOUT_INL_H
#else
#define TROUPE_RUNTIME_CPU_DROPOUT_INL_H
#endif

#include "hwy/highway.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {

inline constexpr int64_t kWordsAtOnce = 4 * kLanes<uint32_t>;

// Writes the words of Philox(key, block + i, step), as in runtime/device/random.h, for each lane i.
HWY_INLINE void PhiloxBlocks(uint64_t key, uint64_t block, uint64_t step, uint32_t* words) {
  const hn::ScalableTag<uint32_t> tag;
  const auto first_low = Splat(static_cast<uint32_t>(block));
  auto word0 = hn::Add(first_low, hn::Iota(tag, 0));
  // A true mask is -1, so subtracting it carries.
  auto word1 = hn::Sub(Splat(static_cast<uint32_t>(block >> 32U)),
                       hn::VecFromMask(tag, hn::Lt(word0, first_low)));
  auto word2 = Splat(static_cast<uint32_t>(step));
  auto word3 = Splat(static_cast<uint32_t>(step >> 32U));
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32U);
  const auto first_factor = Splat(uint32_t{0xD2511F53});
  const auto second_factor = Splat(uint32_t{0xCD9E8D57});
  for (int round = 0; round < 10; ++round) {
    const auto next0 = hn::Xor3(hn::MulHigh(word2, second_factor), word1, Splat(key_low));
    const auto next2 = hn::Xor3(hn::MulHigh(word0, first_factor), word3, Splat(key_high));
    word1 = hn::Mul(word2, second_factor);
    word3 = hn::Mul(word0, first_factor);
    word0 = next0;
    word2 = next2;
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  hn::StoreInterleaved4(word0, word1, word2, word3, tag, words);
}

inline constexpr int64_t kMaxDropoutFactors = 512;

// Writes 0 for each dropped element and 1 / (1 - rate) for the others, for at most
// kMaxDropoutFactors elements from logical index `first`.
inline void DropoutFactors(const DropoutMask& mask, int64_t step, int64_t first, int64_t count,
                           float* factors) {
  std::array<uint32_t, kMaxDropoutFactors + kWordsAtOnce> words;
  const int64_t skipped = first % 4;
  for (int64_t word = 0; word < skipped + count; word += kWordsAtOnce) {
    PhiloxBlocks(mask.key, (first + word) / 4, step, words.data() + word);
  }
  const auto threshold = Splat(mask.threshold);
  const Floats kept = Splat(mask.kept_scale);
  ForEachVector(0, count, [&](auto lanes) {
    const auto draws = hn::LoadU(hn::ScalableTag<uint32_t>(), words.data() + skipped + lanes.first);
    lanes.Store(hn::IfThenZeroElse(hn::RebindMask(FloatTag(), hn::Lt(draws, threshold)), kept),
                factors);
  });
}

}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
