#pragma once

#include <cstdint>

#include "base/shape.h"
#include "runtime/kernels/strided_loop.h"

namespace troupe {

// Output element i reduces the inputs at kept.At(i) + reduced.At(j), for every j. Unless the input
// is empty, one of the two loops has an inner stride of 1.
struct Reduction {
  StridedLoop<1> kept;
  StridedLoop<1> reduced;

  // Whether neighbouring inputs go to the same output, as in a sum of rows. If not, they go to
  // neighbouring outputs, as in a sum of columns.
  bool ReducesInnermost() const {
    return kept.count == 1 || (reduced.count > 1 && reduced.inner_stride(0) == 1);
  }
};

Reduction PlanReduction(const Shape& shape, const Shape& axes);

// A tensor seen as [outer, size, inner] around one axis.
struct AxisSplit {
  int64_t outer = 1;
  int64_t size = 1;
  int64_t inner = 1;
};

AxisSplit SplitAtAxis(const Shape& shape, int64_t axis);
inline AxisSplit SplitAtLastAxis(const Shape& shape) {
  return SplitAtAxis(shape, std::ssize(shape) - 1);
}

}  // namespace troupe
