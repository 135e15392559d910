#pragma once

#include <array>

#include "runtime/device/kernel.h"
#include "runtime/kernels/strided_loop.h"

namespace troupe {

// Strides for reading a dense tensor as one with `axes` axes, aligned at the right: 0 along each
// axis that it lacks or has with size 1.
Shape BroadcastStrides(const Shape& shape, size_t axes);

// Walks an elementwise op's inputs in the order of its dense output. Each inner stride is 0 or 1.
template <int kInputs = 2>
StridedLoop<kInputs> BroadcastLoop(const KernelSpec& spec) {
  const Shape& shape = spec.outputs[0].shape;
  std::array<Shape, kInputs> strides;
  for (int i = 0; i < kInputs; ++i) {
    strides[i] = BroadcastStrides(spec.inputs[i].shape, shape.size());
  }
  return Coalesce<kInputs>(shape, strides);
}

}  // namespace troupe
