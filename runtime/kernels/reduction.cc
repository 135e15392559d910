#include "runtime/kernels/reduction.h"

namespace troupe {

Reduction PlanReduction(const Shape& shape, const Shape& axes) {
  Shape kept = shape;
  Shape reduced(shape.size(), 1);
  for (const int64_t axis : axes) {
    kept[axis] = 1;
    reduced[axis] = shape[axis];
  }
  const Shape strides = RowMajorStrides(shape);
  return {Coalesce<1>(kept, {strides}), Coalesce<1>(reduced, {strides})};
}

AxisSplit SplitAtAxis(const Shape& shape, int64_t axis) {
  AxisSplit split;
  for (int64_t i = 0; i < std::ssize(shape); ++i) {
    (i < axis ? split.outer : (i == axis ? split.size : split.inner)) *= shape[i];
  }
  return split;
}

}  // namespace troupe
