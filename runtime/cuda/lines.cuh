#pragma once

#include <cstdint>

#include "runtime/cuda/team.cuh"
#include "runtime/device/kernel.h"
#include "runtime/kernels/reduction.h"

namespace troupe::cuda {

// A tensor as lines along one of its axes.
struct Lines : AxisSplit {
  constexpr int64_t count() const { return outer * inner; }
  // Where an element of a line lies in the tensor.
  __device__ int64_t At(int64_t line, int64_t position) const {
    return (line / inner * size + position) * inner + line % inner;
  }

  // A team for each line.
  Teams teams() const {
    return inner == 1 ? Teams::ForRows(count(), size) : Teams::ForColumns(count(), size);
  }
};

inline Lines LinesOf(const Operand& tensor, int64_t axis) {
  return {SplitAtAxis(tensor.shape, axis)};
}

}  // namespace troupe::cuda
