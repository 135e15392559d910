// The ways to compute a convolution and its gradients. convolution.cc chooses among them.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "runtime/cpu/onednn.h"
#include "runtime/device/kernel.h"
#include "runtime/kernels/image_geometry.h"

namespace troupe {

// Each of the three kinds computes one of these tensors, or its gradient, from the other two.
struct Convolution : ImageGeometry {
  enum Tensor : uint8_t { kX, kWeight, kY };

  Tensor result = kY;

  // The launch's operands, by `Tensor`.
  std::array<float*, 3> Operands(const Launch& launch) const {
    auto* first = static_cast<float*>(launch.inputs[0]);
    auto* second = static_cast<float*>(launch.inputs[1]);
    auto* output = launch.Output<float>(0);
    if (result == kX) return {output, second, first};
    if (result == kWeight) return {second, output, first};
    return {first, second, output};
  }

  // The length of the weight's row for one output.
  int64_t depth() const { return channels / groups * taps(); }
};

// With oneDNN's convolutions, a tile at a time in the layouts that they choose. Null if no tile
// fits the workspace, or if oneDNN has no fast code for the shape.
KernelOrError NewTiledConvolution(const Convolution& convolution,
                                  const onednn::Handle<dnnl_engine>& engine, int threads);

// As products of the weight and x's windows, which are copied out as columns. Takes any shape.
std::unique_ptr<Kernel> NewUnfoldedConvolution(const Convolution& convolution);

}  // namespace troupe
