#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/shape.h"
#include "base/status.h"

namespace troupe {

namespace proto {
class Job;
}  // namespace proto

class DataFiles;
class ImageFolders;
struct InputData;

// The values of a job's inputs at any step. It keeps no position, so ranks and threads read their
// shares independently, and a resumed run needs only its step. docs/data.md has the rules.
class Dataset {
 public:
  // Opens and checks every input's files, and the held-out ones if the job has `evaluation`.
  // Relative paths start at `folder`. Every input has an axis 0, of size 1 or more.
  static absl::StatusOr<std::unique_ptr<Dataset>> Open(const proto::Job& job,
                                                       const std::filesystem::path& folder);
  ~Dataset();

  // Writes `region` of the tensor that input number `input` has at `step` (from 0), densely and in
  // the input's dtype. Except for images, a region of whole rows is read without allocating.
  absl::Status ReadTraining(int input, int64_t step, const Region& region, void* out) const;
  // The same for the tensor of all held-out rows, which is never shuffled.
  absl::Status ReadHeldOut(int input, const Region& region, void* out) const;

  // Of every input. 0 without `evaluation`.
  int64_t held_out_rows() const;
  // In one epoch. 1 for a job with no inputs.
  int64_t batches() const;
  // The number of distinct characters, for an input that reads CHARACTERS.
  std::optional<int64_t> vocabulary(int input) const;
  // The UTF-8 text of each id, for an input that reads CHARACTERS. Empty for any other.
  std::vector<std::string> characters(int input) const;

 private:
  Dataset();

  std::unique_ptr<DataFiles> files_;
  std::unique_ptr<ImageFolders> image_folders_;
  std::vector<InputData> inputs_;
  uint64_t seed_ = 0;
  bool trains_ = false;
  bool shuffle_ = false;
  bool shift_windows_ = false;
};

}  // namespace troupe
