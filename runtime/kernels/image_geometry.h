// The sizes of a convolution or a pooling. Plain data, for GPU kernels too.
#pragma once

#include <compare>
#include <cstdint>

#include "runtime/device/kernel.h"
#include "runtime/device/random.h"

namespace troupe {

// How a window slides along the height, or along the width.
struct WindowAxis {
  int64_t input = 0;  // The lengths of x, of y and of the window.
  int64_t output = 0;
  int64_t window = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  // Where element `tap` of the window for output `position` lies in x. It may lie in the padding.
  TROUPE_HOST_DEVICE int64_t InputAt(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - padding;
  }
  TROUPE_HOST_DEVICE bool Inside(int64_t position) const {
    return position >= 0 && position < input;
  }

  std::strong_ordering operator<=>(const WindowAxis&) const = default;
};

// In terms of the forward pass, whichever kind it describes.
struct ImageGeometry {
  int64_t samples = 0;
  int64_t channels = 0;  // Of x.
  int64_t outputs = 0;   // The channels of y.
  int64_t groups = 1;    // Positive. A pooling has 1.
  WindowAxis height;
  WindowAxis width;
  bool channels_last = false;  // In x, y and the weight.

  TROUPE_HOST_DEVICE int64_t input_pixels() const { return height.input * width.input; }
  TROUPE_HOST_DEVICE int64_t output_pixels() const { return height.output * width.output; }
  TROUPE_HOST_DEVICE int64_t taps() const { return height.window * width.window; }
  // Whether x or y has no elements, so that any result is all zeros.
  bool empty() const {
    return samples * channels * outputs * input_pixels() * output_pixels() == 0;
  }

  std::strong_ordering operator<=>(const ImageGeometry&) const = default;
};

// For `conv2d` and its two backward kinds.
ImageGeometry PlanConvolution(const KernelSpec& spec);
// For `max_pool2d`, `avg_pool2d` and their backward kinds.
ImageGeometry PlanPooling(const KernelSpec& spec);

}  // namespace troupe
