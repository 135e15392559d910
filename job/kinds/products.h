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
  // Or it adds one of these. The product is then added to the addend, which has y's type and may be
  // y's memory, or after micro-batch 0 to what an F32 y already holds.
  OptionalInput addend;
  bool accumulates = false;

  bool has_epilogue() const { return bias || activation; }
};
// a, b, [bias], [addend] -> y, [preactivation].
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

struct RoutedMatmul {
  int64_t experts = 0;       // Of the logical weights.
  bool transpose_b = false;  // The weights are [experts, columns, depth].
};
// x, weights, ids -> y: each row of x [..., depth] times the matrix of weights [experts, depth,
// columns] that its id names. It gives zeros for the ids in other shards of the weights. An id
// outside the logical weights is a fault.
inline constexpr Kind<RoutedMatmul> kRoutedMatmul("routed_matmul");
// a, b, ids -> y [experts, a's width, b's width]: for each expert, `a^T b` over its rows. It skips
// the ids outside y's shard, and ignores `transpose_b`.
inline constexpr Kind<RoutedMatmul> kRoutedMatmulBackwardWeight("routed_matmul_backward_weight");

}  // namespace troupe::ops
