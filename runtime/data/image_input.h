#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "base/status.h"
#include "job/job.pb.h"
#include "runtime/data/image_folders.h"
#include "runtime/data/image_transform.h"
#include "runtime/data/shuffle.h"

namespace troupe {

// An input with `images`: either their pixels or their class numbers.
class ImageInput {
 public:
  struct Sample {
    const ClassFolder* folder = nullptr;
    int32_t image = 0;  // In the folder.
    int32_t label = 0;
  };
  struct Samples {
    std::string source;  // Names the folders in messages.
    std::vector<Sample> rows;
  };
  // A sample to read. With no draws it gets no random crop or flip.
  struct Pick {
    Sample sample;
    std::optional<SampleDraws> draws;
  };

  // `evaluation` is null when the job has none. `folders` must outlive the result.
  static absl::StatusOr<ImageInput> Open(const proto::Input& input,
                                         const proto::Evaluation* evaluation,
                                         const std::filesystem::path& folder,
                                         ImageFolders& folders);

  const Samples& training() const { return training_; }
  const Samples& held_out() const { return held_out_; }

  // Writes `region`, which has a row for each pick. Of several errors it gives the first row's.
  absl::Status Read(std::span<const Pick> picks, const Region& region, void* out) const;

 private:
  absl::Status ReadPixels(const Pick& pick, const Region& region, float* out) const;

  std::optional<ImageTransform> transform_;  // None for class numbers.
  DType dtype_ = DType::kF32;
  int threads_ = 1;
  Samples training_;
  Samples held_out_;
};

}  // namespace troupe
