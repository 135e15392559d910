#include "runtime/kernels/broadcast.h"

namespace troupe {

Shape BroadcastStrides(const Shape& shape, size_t axes) {
  Shape strides = RowMajorStrides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  strides.insert(strides.begin(), axes - shape.size(), 0);
  return strides;
}

}  // namespace troupe
