// Encodes the images that the tests read.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace troupe {

struct PngForm {
  int colour_type = 2;  // As in the file's header: RGB.
  int depth = 8;
  bool interlaced = false;
  std::vector<uint8_t> palette;
  std::vector<uint8_t> transparency;  // Of the palette's entries.
};

// `samples` has a byte for each value, or two at depth 16.
std::string Png(int height, int width, std::vector<uint8_t> samples, const PngForm& form = {});

enum class JpegForm : uint8_t { kGrey, kColour, kProgressive, kCmyk, kYcck };

// At the best quality, with colour at full resolution.
std::string Jpeg(int height, int width, std::vector<uint8_t> samples, JpegForm form);

// Smooth enough to survive JPEG, and different at each pixel and channel of a small image.
std::vector<uint8_t> Gradient(int height, int width, int channels, int first = 0);

}  // namespace troupe
