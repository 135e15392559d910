#include "runtime/data/exif.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "runtime/data/stored_array.h"

namespace troupe {

int ExifOrientation(std::string_view block) {
  constexpr uint64_t kOrientationTag = 0x0112;
  constexpr uint64_t kEntryBytes = 12;  // A tag, a type, a count and a value.
  const auto number = [&](uint64_t offset, size_t size) -> uint64_t {
    if (offset + size > block.size()) return 0;
    const std::string_view bytes = block.substr(offset, size);
    return block.starts_with("II") ? LittleEndian(bytes) : BigEndian(bytes);
  };
  const uint64_t directory = number(4, 4);
  for (uint64_t index = 0; index < number(directory, 2); ++index) {
    const uint64_t entry = directory + 2 + (index * kEntryBytes);
    if (number(entry, 2) != kOrientationTag) continue;
    const uint64_t value = number(entry + 8, 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

absl::StatusOr<Image> Upright(Image image) {
  const int orientation = image.orientation;
  if (orientation == 1) return image;
  // How to find a shown pixel in the stored image.
  const bool swaps_axes = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  TROUPE_ASSIGN_OR_RETURN(Image upright,
                          Image::Allocate(swaps_axes ? image.width : image.height,
                                          swaps_axes ? image.height : image.width, image.channels));
  uint8_t* out = upright.pixels.get();
  for (int64_t y = 0; y < upright.height; ++y) {
    for (int64_t x = 0; x < upright.width; ++x) {
      auto [row, column] = swaps_axes ? std::pair(x, y) : std::pair(y, x);
      if (from_bottom) row = image.height - 1 - row;
      if (from_right) column = image.width - 1 - column;
      out = std::copy_n(&image.pixels[((row * image.width) + column) * image.channels],
                        image.channels, out);
    }
  }
  return upright;
}

}  // namespace troupe
