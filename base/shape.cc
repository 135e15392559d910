#include "base/shape.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace troupe {

int64_t ElementCount(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

Shape RowMajorStrides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (int axis = static_cast<int>(shape.size()) - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  return strides;
}

std::string ToString(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

Region Intersect(const Region& a, const Region& b) {
  Region common = a;
  for (size_t axis = 0; axis < a.shape.size(); ++axis) {
    const int64_t stop = std::min(a.start[axis] + a.shape[axis], b.start[axis] + b.shape[axis]);
    common.start[axis] = std::max(a.start[axis], b.start[axis]);
    common.shape[axis] = std::max<int64_t>(0, stop - common.start[axis]);
  }
  return common;
}

}  // namespace troupe
