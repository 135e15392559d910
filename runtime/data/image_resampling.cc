#include "runtime/data/image_resampling.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

namespace troupe {
namespace {

// For each pixel of a view's axis, the weights of the image's pixels that make it.
class Filter {
 public:
  explicit Filter(const AxisView& view) {
    for (int64_t pixel = 0; pixel < view.count; ++pixel) {
      Append(view, view.offset + (view.direction * pixel));
      ends_.push_back(weights_.size());
    }
    lowest_ = std::min(lowest_, limit_);
  }

  // The weights apply to consecutive pixels, from first(pixel). A black pixel has none.
  int64_t first(int64_t pixel) const { return firsts_[pixel]; }
  std::span<const float> weights(int64_t pixel) const {
    return std::span(weights_).subspan(ends_[pixel], ends_[pixel + 1] - ends_[pixel]);
  }
  // All weights apply to the image's pixels in [lowest, limit).
  int64_t lowest() const { return lowest_; }
  int64_t limit() const { return limit_; }

 private:
  void Append(const AxisView& view, int64_t position) {
    if (position < 0 || position >= view.scaled_length) {
      firsts_.push_back(0);
      return;
    }
    const double scale = static_cast<double>(view.length) / static_cast<double>(view.scaled_length);
    const double radius = std::max(scale, 1.0);
    const double centre = (static_cast<double>(position) + 0.5) * scale;
    const int64_t begin = std::max<int64_t>(std::llround(centre - radius), 0);
    const int64_t end = std::min<int64_t>(std::llround(centre + radius), view.length);
    const auto triangle = [&](int64_t source) {
      return 1 - (std::abs(static_cast<double>(source) + 0.5 - centre) / radius);
    };
    double total = 0;
    for (int64_t source = begin; source < end; ++source) total += triangle(source);
    for (int64_t source = begin; source < end; ++source) {
      weights_.push_back(static_cast<float>(triangle(source) / total));
    }
    firsts_.push_back(view.first + begin);
    lowest_ = std::min(lowest_, view.first + begin);
    limit_ = std::max(limit_, view.first + end);
  }

  std::vector<int64_t> firsts_;
  std::vector<size_t> ends_ = {0};
  std::vector<float> weights_;
  int64_t lowest_ = std::numeric_limits<int64_t>::max();
  int64_t limit_ = 0;
};

// `line` starts at the filter's lowest pixel.
template <int Channels>
void FilterLine(const Filter& filter, int64_t count, const float* line, float* out) {
  for (int64_t pixel = 0; pixel < count; ++pixel) {
    std::array<float, Channels> sums{};
    int64_t source = (filter.first(pixel) - filter.lowest()) * Channels;
    for (const float weight : filter.weights(pixel)) {
      for (float& sum : sums) sum += weight * line[source++];
    }
    out = std::ranges::copy(sums, out).out;
  }
}

}  // namespace

void Resample(const Image& image, const ImageView& view, float* out) {
  const Filter rows(view.rows);
  const Filter columns(view.columns);
  const auto filter_line = image.channels == 1 ? FilterLine<1> : FilterLine<3>;
  std::vector<float> line((columns.limit() - columns.lowest()) * image.channels);
  for (int64_t row = 0; row < view.rows.count; ++row) {
    // Rows are blended first: that vectorises, and leaves fewer for the pass that does not.
    std::ranges::fill(line, 0.0F);
    int64_t source = rows.first(row);
    for (const float weight : rows.weights(row)) {
      const uint8_t* bytes =
          &image.pixels[((source++ * image.width) + columns.lowest()) * image.channels];
      for (float& sum : line) sum += weight * static_cast<float>(*bytes++);
    }
    filter_line(columns, view.columns.count, line.data(), out);
    out += view.columns.count * image.channels;
  }
}

}  // namespace troupe
