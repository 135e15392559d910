// The ways to compute a convolution and its gradients. convolution.cc chooses among them.
#pragma once

#include <array>
#include <cstdint>

#include "job/kinds/cpu_workspace.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/kernels/image_geometry.h"

namespace troupe {

// Each of the three kinds computes one of these tensors, or its gradient, from the other two.
struct Convolution : ImageGeometry {
  enum Tensor : uint8_t { kX, kWeight, kY };

  Tensor result = kY;
  bool rounds = false;  // As in ProductShape.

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

// As products of the weight and x's windows, which are copied out as rows. It takes any shape.
Body UnfoldedConvolution(const Convolution& convolution);

// The next two need the channels last.

// For one channel of x and one of y in each group. It is null if the window is too large.
Body DepthwiseConvolution(const Convolution& convolution);
// For the shapes that have such a workspace. Its launches have that beside the products' own.
Body WinogradConvolution(const Convolution& convolution, const WinogradWorkspace& workspace);

// The length of equal pieces, none longer than `limit`, that cover `size`.
constexpr int64_t EvenPiece(int64_t size, int64_t limit) {
  return DivideRoundingUp(size, DivideRoundingUp(size, limit));
}

}  // namespace troupe
