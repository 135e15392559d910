#pragma once

#include <array>
#include <cstdint>

#include "tests/emulator/matrix.h"

namespace troupe::emulator {

// y = conv2d(x, weight), or the gradient of one of the two, which then takes that tensor's place.
struct Convolution {
  // Sizes and strides have the channels second, wherever they are stored.
  struct Tensor {
    int64_t At(int64_t first, int64_t channel, int64_t row, int64_t column) const {
      return first * strides[0] + channel * strides[1] + row * strides[2] + column * strides[3];
    }
    int64_t count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

    std::array<int64_t, 4> sizes = {};
    std::array<int64_t, 4> strides = {};
    Elements elements;
  };
  enum Role : uint8_t { kX, kWeight, kY };

  bool IsValid() const;
  void Run() const;

  std::array<Tensor, 3> tensors;  // By Role.
  Role result = kY;
  bool accumulates = false;
  // For the height and the width.
  std::array<int64_t, 2> padding = {};
  std::array<int64_t, 2> stride = {};
  std::array<int64_t, 2> dilation = {};
};

}  // namespace troupe::emulator
