#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace troupe {

inline constexpr int kMaxAxes = 8;

// Sizes, outermost axis first. Also serves for a position or for strides.
using Shape = std::vector<int64_t>;

int64_t ElementCount(std::span<const int64_t> shape);
Shape RowMajorStrides(const Shape& shape);
// As "[2, 3]".
std::string ToString(std::span<const int64_t> shape);

constexpr int64_t DivideRoundingUp(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return DivideRoundingUp(value, multiple) * multiple;
}

// A box of elements inside a tensor.
struct Region {
  Shape start;
  Shape shape;

  static Region Whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }
  bool operator==(const Region&) const = default;
};

// Has no elements when the two do not meet.
Region Intersect(const Region& a, const Region& b);

// Calls visit(first, count) for each run of consecutive elements that `region` covers in a
// row-major tensor of shape `whole`, in order. Runs are as long as they can be.
template <typename Visit>
void ForEachRun(const Shape& whole, const Region& region, Visit visit) {
  const int64_t total = ElementCount(region.shape);
  if (total == 0) return;
  const Shape strides = RowMajorStrides(whole);
  int outer_axes = static_cast<int>(whole.size());
  int64_t length = 1;
  while (outer_axes > 0) {
    length *= region.shape[--outer_axes];
    if (region.shape[outer_axes] != whole[outer_axes]) break;
  }
  int64_t origin = 0;
  for (size_t axis = 0; axis < whole.size(); ++axis) origin += region.start[axis] * strides[axis];
  for (int64_t run = 0; run < total / length; ++run) {
    int64_t first = origin;
    int64_t rest = run;
    for (int axis = outer_axes - 1; axis >= 0; --axis) {
      first += rest % region.shape[axis] * strides[axis];
      rest /= region.shape[axis];
    }
    visit(first, length);
  }
}

}  // namespace troupe
