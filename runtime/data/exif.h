// The orientation that a camera notes in a picture, rather than turn the pixels.
#pragma once

#include <string_view>

#include "base/status.h"
#include "runtime/data/image_decoding.h"

namespace troupe {

// The orientation in a block of EXIF data that starts with its TIFF header. Gives 1, which means
// upright, if the block has none or is damaged.
int ExifOrientation(std::string_view block);

// The image as its orientation says that it should be shown.
absl::StatusOr<Image> Upright(Image image);

}  // namespace troupe
