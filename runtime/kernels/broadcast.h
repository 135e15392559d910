#pragma once

#include "runtime/device/kernel.h"
#include "runtime/kernels/strided_loop.h"

namespace troupe {

// Strides for reading a dense tensor as one with `axes` axes, aligned at the right: 0 along each
// axis that it lacks or has with size 1.
Shape BroadcastStrides(const Shape& shape, size_t axes);

// Walks a binary op's inputs in the order of its dense output. Each inner stride is 0 or 1.
StridedLoop<2> BroadcastLoop(const KernelSpec& spec);

}  // namespace troupe
