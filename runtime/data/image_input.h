#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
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

    std::filesystem::path path() const { return folder->path / folder->images[image]; }
  };
  struct Samples {
    std::string source;  // Names the folders in messages.
    std::vector<Sample> rows;
  };
  // A row to read. With no draws it gets no random crop or flip.
  struct Pick {
    int64_t row = 0;
    std::optional<SampleDraws> draws;
  };
  // Is told of an image that cannot be read, and why. It is called from any thread.
  using OnUnreadable = std::function<void(const absl::Status& reason)>;

  // `evaluation` is null when the job has none. `folders` must outlive the result.
  static absl::StatusOr<ImageInput> Open(const proto::Input& input,
                                         const proto::Evaluation* evaluation,
                                         const std::filesystem::path& folder,
                                         ImageFolders& folders);

  bool reads_labels() const { return !transform_; }
  // The names of the training data's classes, sorted byte by byte.
  const std::vector<std::string>& found_classes() const { return found_classes_; }
  // Gives each class its place in the list, which holds all that were found.
  void Number(const std::vector<std::string>& classes);

  // Decodes every one of the samples, and returns those that can be read.
  Samples Readable(const Samples& samples, const OnUnreadable& on_unreadable) const;
  // Writes `region`, which has a row for each pick. Of several errors it gives the first row's.
  // With `on_unreadable`, an image that cannot be read gives way to the next one in its class's
  // folder that can, so that the labels stay right without anyone looking at the images.
  absl::Status Read(const Samples& samples, std::span<const Pick> picks, const Region& region,
                    const OnUnreadable& on_unreadable, void* out) const;

  // Of the names of all, and the contents of some.
  static uint64_t Fingerprint(const Samples& samples);

  Samples training;
  Samples held_out;

 private:
  std::optional<ImageTransform> transform_;  // None for class numbers.
  bool turns_upright_ = false;
  DType dtype_ = DType::kF32;
  int threads_ = 1;
  std::vector<std::string> found_classes_;
  std::map<std::string, int32_t> numbers_;  // By the class's name.
};

}  // namespace troupe
