// The parts of cross-entropy. Logits are [..., classes] and may be a shard of the classes, labels
// are [...], and log-sum-exp is [..., 1], over all classes. A label outside the logical classes is
// a fault. Below, e is the label smoothing and C the number of logical classes.
#pragma once

#include <cstdint>
#include <optional>

#include "job/kinds/op.h"

namespace troupe::ops {

struct CrossEntropy {
  int64_t ignore_index = -100;  // Every kind skips these labels.
  double label_smoothing = 0;
  // Only kCrossEntropyAndGradient has this. Later columns are padding, with a gradient of 0.
  std::optional<int64_t> classes;
};
// logits, labels, log-sum-exp -> scalar: the sum of `log-sum-exp - logit[label]` over the labels in
// this shard.
inline constexpr Kind<CrossEntropy> kCrossEntropySum("cross_entropy_sum");
// logits, labels, log-sum-exp -> losses [...]: `(1 - e) * (log-sum-exp - logit[label])` if the
// label is in this shard, plus, unless e is 0, `e / C` times the shard's sum of `log-sum-exp -
// logit`.
inline constexpr Kind<CrossEntropy> kCrossEntropyTokens("cross_entropy_tokens");
// dy, logits, labels, log-sum-exp -> dlogits, which may be the logits' memory:
// `dy * (exp(logit - log-sum-exp) - (1 - e) * one_hot(label) - e / C)`, with zeros in skipped and
// faulty rows. dy is a scalar, or has the labels' shape.
inline constexpr Kind<CrossEntropy> kCrossEntropyBackward("cross_entropy_backward");
// dy, logits, labels -> dlogits, losses: the last two kinds together, over whole classes.
inline constexpr Kind<CrossEntropy> kCrossEntropyAndGradient("cross_entropy_and_gradient");
// labels -> I64 scalar.
inline constexpr Kind<CrossEntropy> kCountLabels("count_labels");
// logits, labels -> I64 scalar: the rows whose first largest logit is at the label. The classes are
// whole.
inline constexpr Kind<CrossEntropy> kCountCorrect("count_correct");

// I64 count -> scalar: `max(count, 1)`.
inline constexpr Kind<Plain> kMeanDivisor("mean_divisor");

}  // namespace troupe::ops
