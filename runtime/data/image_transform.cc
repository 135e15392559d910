#include "runtime/data/image_transform.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <vector>

namespace troupe {
namespace {

using Numbers = google::protobuf::RepeatedField<double>;

constexpr int64_t kMaxSide = 65535;
constexpr double kDefaultLeastArea = 0.08;
constexpr double kWidestProportion = 4.0 / 3;

absl::Status CheckType(const proto::Input& input) {
  const auto is_side = [](int64_t size) { return size >= 1 && size <= kMaxSide; };
  if (input.dtype() == proto::F32 && input.shape_size() == 4 &&
      (input.shape(1) == 1 || input.shape(1) == 3) && is_side(input.shape(2)) &&
      is_side(input.shape(3))) {
    return absl::OkStatus();
  }
  return Refusal("pixels are F32 [batch, 1 or 3, height, width] with sides of 1 to ", kMaxSide,
                 ", not ", proto::DType_Name(input.dtype()), " ", ToString(input.shape()),
                 "; for class numbers, set `labels: true`");
}

absl::Status CheckCrop(const proto::Images& images, int64_t shorter_side) {
  if (!proto::Images::Crop_IsValid(images.crop())) {
    return Refusal("unknown crop ", static_cast<int>(images.crop()));
  }
  if (images.resize() != 0 && (images.resize() < shorter_side || images.resize() > kMaxSide)) {
    return Refusal("resize must be from the input's shorter side, ", shorter_side, ", to ",
                   kMaxSide, ", not ", images.resize());
  }
  if (images.padding() < 0 || images.padding() > kMaxSide) {
    return Refusal("padding must be from 0 to ", kMaxSide, ", not ", images.padding());
  }
  if (images.padding() != 0 && images.crop() != proto::Images::RANDOM) {
    return Refusal("padding needs `crop: RANDOM`");
  }
  if (!images.has_least_area()) return absl::OkStatus();
  if (images.crop() != proto::Images::RANDOM_RESIZED) {
    return Refusal("least_area needs `crop: RANDOM_RESIZED`");
  }
  if (images.least_area() > 0 && images.least_area() <= 1) return absl::OkStatus();
  return Refusal("least_area must be above 0 and at most 1, not ", images.least_area());
}

absl::Status CheckNumbers(std::string_view name, const Numbers& numbers, int64_t channels) {
  if (numbers.size() > 1 && numbers.size() != channels) {
    return Refusal(name, " has ", numbers.size(), " numbers; give it one, or one for each of the ",
                   channels, " channels");
  }
  for (const double number : numbers) {
    if (!std::isfinite(number)) return Refusal(name, " must be finite, not ", number);
  }
  return absl::OkStatus();
}

float OfChannel(const Numbers& numbers, int channel, float unset) {
  if (numbers.empty()) return unset;
  return static_cast<float>(numbers[numbers.size() == 1 ? 0 : channel]);
}

// Takes the middle of a whole side. Halves round to even, as in torchvision.
AxisView Middle(int64_t length, int64_t scaled_length, int64_t count) {
  return {.length = length,
          .scaled_length = scaled_length,
          .offset = std::llrint(static_cast<double>(scaled_length - count) / 2),
          .count = count};
}

void MoveAtRandom(AxisView& view, int64_t padding, SampleDraws& draws) {
  const int64_t room = view.scaled_length + (2 * padding) - view.count;
  if (room > 0) view.offset = draws.UpTo(room) - padding;
}

}  // namespace

ImageTransform::ImageTransform(const proto::Input& input)
    : settings_(input.images()),
      channels_(input.shape(1)),
      height_(input.shape(2)),
      width_(input.shape(3)) {}

absl::StatusOr<ImageTransform> ImageTransform::Create(const proto::Input& input) {
  const proto::Images& images = input.images();
  TROUPE_RETURN_IF_ERROR(CheckType(input));
  TROUPE_RETURN_IF_ERROR(CheckCrop(images, std::min(input.shape(2), input.shape(3))));
  TROUPE_RETURN_IF_ERROR(CheckNumbers("mean", images.mean(), input.shape(1)));
  TROUPE_RETURN_IF_ERROR(CheckNumbers("std", images.std(), input.shape(1)));
  for (const double deviation : images.std()) {
    if (deviation <= 0) return Refusal("std must be above 0, not ", deviation);
  }
  return ImageTransform(input);
}

ImageView ImageTransform::Centre(int64_t height, int64_t width) const {
  const int64_t resize = settings_.resize();
  // One side is scaled to a given length, and the other in proportion.
  const bool by_height = resize == 0 ? height_ * width >= width_ * height : height <= width;
  const int64_t from = by_height ? height : width;
  const int64_t covering = by_height ? height_ : width_;
  const int64_t to = resize == 0 ? covering : resize;
  return {Middle(height, height * to / from, height_), Middle(width, width * to / from, width_)};
}

// The crop of Szegedy et al., "Going deeper with convolutions", 2014.
ImageView ImageTransform::RandomBox(int64_t height, int64_t width, SampleDraws& draws) const {
  constexpr int kAttempts = 10;
  const auto box = [&](int64_t top, int64_t left, int64_t rows, int64_t columns) {
    return ImageView{{.first = top, .length = rows, .scaled_length = height_, .count = height_},
                     {.first = left, .length = columns, .scaled_length = width_, .count = width_}};
  };
  const double least_area = settings_.has_least_area() ? settings_.least_area() : kDefaultLeastArea;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area = static_cast<double>(height * width) * draws.Between(least_area, 1);
    const double proportion = std::pow(kWidestProportion, draws.Between(-1, 1));
    const int64_t rows = std::llround(std::sqrt(area / proportion));
    const int64_t columns = std::llround(std::sqrt(area * proportion));
    if (rows < 1 || rows > height || columns < 1 || columns > width) continue;
    const int64_t top = draws.UpTo(height - rows);
    const int64_t left = draws.UpTo(width - columns);
    return box(top, left, rows, columns);
  }
  // Few boxes fit a long, thin image. Take the largest one in the middle.
  const int64_t longest =
      std::llround(kWidestProportion * static_cast<double>(std::min(height, width)));
  const int64_t rows = std::min(height, longest);
  const int64_t columns = std::min(width, longest);
  return box((height - rows) / 2, (width - columns) / 2, rows, columns);
}

ImageView ImageTransform::ChooseView(int64_t height, int64_t width,
                                     std::optional<SampleDraws> draws) const {
  ImageView view = Centre(height, width);
  if (!draws) return view;
  if (settings_.crop() == proto::Images::RANDOM) {
    MoveAtRandom(view.rows, settings_.padding(), *draws);
    MoveAtRandom(view.columns, settings_.padding(), *draws);
  } else if (settings_.crop() == proto::Images::RANDOM_RESIZED) {
    view = RandomBox(height, width, *draws);
  }
  if (settings_.flip() && draws->UpTo(1) == 1) {
    view.columns.offset += width_ - 1;
    view.columns.direction = -1;
  }
  return view;
}

void ImageTransform::Apply(const Image& image, std::optional<SampleDraws> draws,
                           const Region& region, float* out) const {
  const ImageView view = ChooseView(image.height, image.width, draws);
  const int64_t pixels = region.shape[2] * region.shape[3];
  std::vector<float> values(pixels * image.channels);
  Resample(image,
           {view.rows.Part(region.start[2], region.shape[2]),
            view.columns.Part(region.start[3], region.shape[3])},
           values.data());
  const bool to_grey = image.channels > channels_;
  for (int index = 0; index < region.shape[1]; ++index) {
    const int channel = static_cast<int>(region.start[1]) + index;
    const float mean = 255 * OfChannel(settings_.mean(), channel, 0);
    const float deviation = 255 * OfChannel(settings_.std(), channel, 1);
    const float* from = values.data() + (channel % image.channels);
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      const float* at = from + (pixel * image.channels);
      // The luma of ITU-R BT.601, which is also a JPEG file's own grey.
      const float value = to_grey ? (0.299F * at[0]) + (0.587F * at[1]) + (0.114F * at[2]) : *at;
      *out++ = (value - mean) / deviation;
    }
  }
}

}  // namespace troupe
