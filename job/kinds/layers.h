// The layers of a transformer.
#pragma once

#include <cstdint>
#include <optional>

#include "job/kinds/op.h"

namespace troupe::ops {

// x -> y.
inline constexpr Kind<Axis> kSoftmax("softmax");
// dy, y -> dx.
inline constexpr Kind<Axis> kSoftmaxBackward("softmax_backward");

// Norms work over the last axis. Their statistics have x's shape without it.
struct Norm {
  double eps = 0;
  OptionalInput bias;
  // Fusion adds both of these. The op then normalises x plus the addend, and keeps that sum.
  OptionalInput addend;
  OptionalOutput sum;
};
// x, weight, [bias], [addend] -> y, mean, inverse deviation, [sum].
inline constexpr Kind<Norm> kLayerNorm("layer_norm");
// x, weight, [addend] -> y, inverse deviation, [sum].
inline constexpr Kind<Norm> kRmsNorm("rms_norm");

struct NormBackward {
  OptionalInput addend;  // Fusion adds this, to be added to dx.
  OptionalOutput dbias;
  // On a GPU it adds these too: dx in BF16, and dx summed over all axes but the last, which stay
  // with size 1.
  OptionalOutput bf16_copy;
  OptionalOutput column_sums;
};
// dy, x, weight, mean, inverse deviation, [addend] -> dx, dweight, [dbias], [bf16_copy],
// [column_sums].
inline constexpr Kind<NormBackward> kLayerNormBackward("layer_norm_backward");
// dy, x, weight, inverse deviation, [addend] -> dx, dweight, [bf16_copy], [column_sums].
inline constexpr Kind<NormBackward> kRmsNormBackward("rms_norm_backward");

struct Rotary {
  double base = 10000;
  bool interleaved = false;  // Pair i is elements 2i and 2i + 1, rather than i and i + width / 2.
  bool inverse = false;      // Turn back.
  bool time_major = false;   // x and y are [batch, time, heads, width].
};
// x, positions -> y: turns pair i by `position * base^(-2i / width)`. x is [batch, heads, time,
// width], and the integer positions are [time] or [batch, time].
inline constexpr Kind<Rotary> kRotary("rotary");

// What a query that sees no key gives, as in job/ops.proto. Its log-sum-exp is minus infinity. The
// mean of the values has no dropout.
enum class Blind : uint8_t { kFilled, kAdded };

// q is [batch, heads, queries, width], k is [batch, groups, keys, width], v and y may have another
// width, and log-sum-exp is [batch, heads, queries]. Head h uses group `h / (heads / groups)`.
struct Attention {
  bool causal = false;  // Query i sees keys 0 to i.
  double scale = 1;
  double dropout = 0;  // It indexes the logical [batch, heads, queries, keys].
  Random random;
  OptionalInput key_mask;     // BOOL [batch, keys], and true for the keys that count.
  OptionalInput segment_ids;  // Integers, [batch, time]. A query sees only its segment's keys.
  // Query i sees at most the keys from `i - window_left` to `i + window_right`.
  std::optional<int64_t> window_left;
  std::optional<int64_t> window_right;
  std::optional<double> soft_cap;  // A scaled score s becomes `cap * tanh(s / cap)`.
  OptionalInput bias;              // F32, broadcast to the scores and added to them last.
  OptionalInput sinks;             // F32 [heads]: a further score, which counts in log-sum-exp.
  OptionalOutput dscores;          // F32 [batch, heads, queries, keys], for the bias.
  std::optional<Blind> blind;      // Unset: zeros, and no gradient.
  MathMode mode;

  // Fusion sets these. With the first, tensors of four axes are [batch, time, heads, width]. With
  // the second too, q, k and v are the same tensor, which has this many heads of q and then those
  // of k and of v. So is the one gradient.
  bool time_major = false;
  std::optional<int64_t> packed_heads;
};
// q, k, v, [key_mask], [segment_ids], [bias], [sinks] -> y, log-sum-exp. The scores are never
// stored whole.
inline constexpr Kind<Attention> kAttention("attention");
// dy, q, k, v, y, log-sum-exp, [key_mask], [segment_ids], [bias] -> dq, dk, dv, [dscores].
inline constexpr Kind<Attention> kAttentionBackward("attention_backward");

}  // namespace troupe::ops
