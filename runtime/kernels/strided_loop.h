#pragma once

#include <array>
#include <cstdint>

#include "base/shape.h"
#include "runtime/device/random.h"

namespace troupe {

// Nested loops that walk several operands together. There is at least one axis, and the last is the
// innermost. Plain data, so that a GPU kernel can take it by value.
// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
template <int kOperands>
struct StridedLoop {
  struct Offsets {
    int64_t of[kOperands];
  };

  int axes = 1;
  int64_t count = 1;  // The product of `shape`.
  int64_t shape[kMaxAxes] = {1};
  int64_t strides[kOperands][kMaxAxes] = {};  // In elements.

  TROUPE_HOST_DEVICE int64_t inner_size() const { return shape[axes - 1]; }
  TROUPE_HOST_DEVICE int64_t inner_stride(int operand) const { return strides[operand][axes - 1]; }

  // Where each operand is at iteration `index`, which is below `count`.
  TROUPE_HOST_DEVICE Offsets At(int64_t index) const {
    Offsets offsets = {};
    for (int axis = axes - 1; axis > 0; --axis) {
      const int64_t position = index % shape[axis];
      index /= shape[axis];
      for (int i = 0; i < kOperands; ++i) offsets.of[i] += position * strides[i][axis];
    }
    for (int i = 0; i < kOperands; ++i) offsets.of[i] += index * strides[i][0];
    return offsets;
  }
};
// NOLINTEND(modernize-avoid-c-arrays)

// The same walk with the fewest axes: drops those of size 1, and joins neighbours that every
// operand steps through evenly. A walk of no elements or one has a single axis, with strides of 1.
template <int kOperands>
StridedLoop<kOperands> Coalesce(const Shape& shape, const std::array<Shape, kOperands>& strides) {
  StridedLoop<kOperands> loop;
  loop.count = ElementCount(shape);
  if (loop.count <= 1) {
    loop.shape[0] = loop.count;
    for (int i = 0; i < kOperands; ++i) loop.strides[i][0] = 1;
    return loop;
  }
  loop.axes = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    bool joins = loop.axes > 0;
    for (int i = 0; joins && i < kOperands; ++i) {
      joins = loop.inner_stride(i) == strides[i][axis] * shape[axis];
    }
    if (!joins) loop.shape[loop.axes++] = 1;
    loop.shape[loop.axes - 1] *= shape[axis];
    for (int i = 0; i < kOperands; ++i) loop.strides[i][loop.axes - 1] = strides[i][axis];
  }
  return loop;
}

}  // namespace troupe
