// Kinds that reduce or scan along axes. A reduced axis stays, with size 1.
#pragma once

#include <cstdint>

#include "job/kinds/op.h"

namespace troupe::ops {

struct Reduce {
  Shape axes;  // Ascending.
  // A maximum or log-sum-exp over a split axis runs twice. The first run gives a result for each
  // shard, and has the number of shards along each of `axes` here. Otherwise this is empty.
  Shape shards;
};
// x -> y. It also takes I32 and I64.
inline constexpr Kind<Reduce> kSum("sum");
// x -> y. It also takes I32 and I64. NaN wins. Of nothing, minus infinity or the lowest integer.
inline constexpr Kind<Reduce> kMax("max");
// x -> y, over the last axis only. Of nothing, or of minus infinities, minus infinity.
inline constexpr Kind<Reduce> kLogSumExp("log_sum_exp");

struct Cumsum {
  int64_t axis = 0;
  bool reverse = false;  // Sum from the end.
};
// x -> y, of x's shape. It also takes I32 and I64.
inline constexpr Kind<Cumsum> kCumsum("cumsum");

// x -> I64 y: the position of the first largest. It also takes I32 and I64. NaN wins.
inline constexpr Kind<Axis> kArgmax("argmax");

struct Argsort {
  int64_t count = 0;
  bool descending = false;
};
// x -> I64 y: the first `count` positions of a stable sort along the last axis. It also takes I32
// and I64. NaN is largest.
inline constexpr Kind<Argsort> kArgsort("argsort");

struct Sample {
  double temperature = 1;
  int64_t top_k = 0;  // Only logits not below the `top_k`th largest are drawn. 0: all.
  Random random;
};
// logits -> I64 y: along the last axis, the first largest of `logit / temperature - log(-log(u))`,
// where u is `((word >> 9) + 0.5) / 2^23` of the logit's random word.
inline constexpr Kind<Sample> kSample("sample");

}  // namespace troupe::ops
