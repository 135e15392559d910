#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/shape.h"
#include "base/status.h"
#include "runtime/data/numbering.h"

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

  int64_t training_rows(int input) const;
  // Of every input. 0 without `evaluation`.
  int64_t held_out_rows() const;
  // In one epoch. 1 for a job with no inputs.
  int64_t batches() const;
  // What the user should know of the data, in a run that ends after `steps`.
  std::vector<std::string> Notices(int64_t steps) const;
  // Of each input's rows and a sample of their contents, whatever the files are called. The first
  // call reads up to kFingerprintBytes.
  absl::StatusOr<std::vector<uint64_t>> Fingerprints() const;
  // Why each image was passed over that has been so far, in a job that asks for that.
  std::set<std::string> unreadable_images() const;

  // Characters and classes are numbered in sorted order, unless Adopt is called.
  const Numbering& numbering() const { return numbering_; }
  // Takes the numbers that some weights were trained with, and gives the next ones to what those
  // have not seen. `source` names the weights. Returns notices. Only the first call has an effect,
  // so every rank that shares the dataset may make it, before any of them reads.
  std::vector<std::string> Adopt(const Numbering& stored, const std::string& source);
  // How many ids an input has, if it reads CHARACTERS.
  std::optional<int64_t> vocabulary(int input) const;

 private:
  Dataset();

  absl::Status SkipUnreadableImages(const proto::Job& job);
  void NoteUnreadable(const absl::Status& reason) const;
  std::string AdoptCharacters(const Numbering& stored, const std::string& source);
  std::string AdoptClasses(InputData& input, const Numbering& stored, const std::string& source);

  std::unique_ptr<DataFiles> files_;
  std::unique_ptr<ImageFolders> image_folders_;
  std::vector<InputData> inputs_;
  Numbering numbering_;
  uint64_t seed_ = 0;
  bool trains_ = false;
  bool shuffle_ = false;
  bool shift_windows_ = false;
  bool skips_unreadable_images_ = false;

  mutable std::mutex mutex_;  // For the rest.
  mutable std::set<std::string> unreadable_images_;
  mutable std::optional<absl::StatusOr<std::vector<uint64_t>>> fingerprints_;
  std::optional<std::vector<std::string>> adoption_notices_;
};

// Lets the ranks that are threads of one process open a run's data once between them.
class SharedDataset {
 public:
  // As Dataset::Open. Every caller has the same job, and gets the first one's result.
  absl::StatusOr<std::shared_ptr<Dataset>> Open(const proto::Job& job,
                                                const std::filesystem::path& folder);

 private:
  std::once_flag once_;
  absl::StatusOr<std::shared_ptr<Dataset>> dataset_;
};

}  // namespace troupe
