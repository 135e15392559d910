#include "runtime/kernels/dropout_mask.h"

#include <numeric>

namespace troupe {

DropoutMask PlanDropoutMask(const Operand& shard, double rate, const ops::Random& random) {
  const bool micro_batched = random.micro_batches > 1;
  const int64_t axis = random.micro_batch_axis;
  Shape whole = shard.logical_shape;
  const int64_t part = micro_batched ? whole[axis] / random.span : 0;
  if (micro_batched) whole[axis] = part * random.micro_batches;
  const Shape strides = RowMajorStrides(whole);
  return {
      .key = random.key,
      .threshold = DropThreshold(rate),
      .kept_scale = static_cast<float>(1 / (1 - rate)),
      .loop = Coalesce<1>(shard.shape, {strides}),
      .origin = std::inner_product(strides.begin(), strides.end(), shard.start.begin(), int64_t{0}),
      .micro_batch_stride = micro_batched ? part * strides[axis] : 0,
  };
}

}  // namespace troupe
