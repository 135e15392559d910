// Matrix products.
#pragma once

#include <cstdint>
#include <optional>

#include "job/kinds/chain.h"

namespace troupe::ops {

struct Matmul {
  bool transpose_a = false;
  bool transpose_b = false;
  // y's axes before its last two. The factors' leading axes that it lacks, or has with size 1, are
  // summed, so that a weight's gradient is one product. Unset: they broadcast and none is summed.
  std::optional<Shape> leading_axes;
  MathMode mode;

  // Fusion adds these. The bias is [columns], and the activation is ReLU or the tanh GELU.
  OptionalInput bias;
  std::optional<OpKind> activation;
  OptionalOutput preactivation;
};
// a, b, [bias] -> y, [preactivation].
inline constexpr Kind<Matmul> kMatmul("matmul");

struct Contract {
  // How many axes those groups have, which may be none.
  int64_t batch_axes = 0;
  int64_t depth_axes = 0;
  // Transposing swaps an operand's last two groups.
  bool transpose_a = false;
  bool transpose_b = false;
  MathMode mode;
};
// a, b -> y: a matmul over groups of axes. a is [batch..., rows..., depth...], b is [batch...,
// depth..., columns...] and y is [batch..., rows..., columns...].
inline constexpr Kind<Contract> kContract("contract");

}  // namespace troupe::ops
