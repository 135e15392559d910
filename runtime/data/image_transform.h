#pragma once

#include <cstdint>
#include <optional>

#include "base/shape.h"
#include "base/status.h"
#include "job/job.pb.h"
#include "runtime/data/image_decoding.h"
#include "runtime/data/image_resampling.h"
#include "runtime/data/shuffle.h"

namespace troupe {

// Turns an image of any size into a row of an input: resized, cropped, flipped and normalised.
class ImageTransform {
 public:
  // Checks the input's type and its `images`.
  static absl::StatusOr<ImageTransform> Create(const proto::Input& input);

  // The part of an image that becomes the row. Without `draws` it is the centre.
  ImageView ChooseView(int64_t height, int64_t width, std::optional<SampleDraws> draws) const;
  // Writes one row's share of `region`, whose axis 0 it ignores.
  void Apply(const Image& image, std::optional<SampleDraws> draws, const Region& region,
             float* out) const;

 private:
  explicit ImageTransform(const proto::Input& input);

  ImageView Centre(int64_t height, int64_t width) const;
  ImageView RandomBox(int64_t height, int64_t width, SampleDraws& draws) const;

  proto::Images settings_;
  int64_t channels_;
  int64_t height_;
  int64_t width_;
};

}  // namespace troupe
