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

StridedLoop<2> BroadcastLoop(const KernelSpec& spec) {
  const Shape& shape = spec.outputs[0].shape;
  return Coalesce<2>(shape, {BroadcastStrides(spec.inputs[0].shape, shape.size()),
                             BroadcastStrides(spec.inputs[1].shape, shape.size())});
}

}  // namespace troupe
