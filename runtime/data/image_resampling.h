// Crops, scales and mirrors an image in one pass, computing only the pixels that are asked for.
#pragma once

#include <cstdint>

#include "runtime/data/image_decoding.h"

namespace troupe {

// Along one axis: a range of the image is scaled to a new length, and `count` pixels of that are
// taken. Those that fall outside it are black.
struct AxisView {
  int64_t first = 0;  // The range.
  int64_t length = 0;
  int64_t scaled_length = 0;
  int64_t offset = 0;  // Of the first pixel taken.
  int64_t count = 0;
  int64_t direction = 1;  // -1 takes the next pixel from the left, which mirrors.

  // The view of `size` of this one's pixels, from number `start`.
  AxisView Part(int64_t start, int64_t size) const {
    return {first, length, scaled_length, offset + (direction * start), size, direction};
  }
};

struct ImageView {
  AxisView rows;
  AxisView columns;
};

// Writes [rows, columns, the image's channels] values in 0..255. The filter is bilinear, and widens
// when it shrinks so that every pixel counts. A value does not depend on which others are taken.
void Resample(const Image& image, const ImageView& view, float* out);

}  // namespace troupe
