// Decodes JPEG and PNG files.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/status.h"

namespace troupe {

// Bounds the memory that a header can ask for, and is above what cameras make.
inline constexpr int64_t kMaxImagePixels = int64_t{1} << 27U;

struct Image {
  int64_t height = 0;
  int64_t width = 0;
  int channels = 0;                   // 1 for grey, or 3 for red, green and blue.
  std::unique_ptr<uint8_t[]> pixels;  // [height, width, channels].
  int orientation = 1;                // As EXIF numbers it. The pixels are as they were stored.

  static absl::StatusOr<Image> Allocate(int64_t height, int64_t width, int channels);
};

// Tells the format from the content, and drops transparency. Errors leave out the file's name.
absl::StatusOr<Image> DecodeImage(std::string_view file);

}  // namespace troupe
