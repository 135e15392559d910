#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "base/dtype.h"
#include "base/shape.h"
#include "base/status.h"
#include "job/job.pb.h"
#include "runtime/data/data_files.h"
#include "runtime/data/image_folders.h"
#include "runtime/data/image_input.h"

namespace troupe {

// A range of a file sequence, cut into rows: an input's training part or its held-out part.
struct Split {
  std::string source;  // Names the files in messages.
  FileSequence files;  // None for images.
  int64_t rows = 0;
  int64_t first = 0;  // The element at which row 0 starts.
  int64_t spare = 0;  // Tokens after the last window, by which it may start later.
};

// One input's files, checked against its declaration.
struct InputData {
  std::string name;
  std::string label;  // Names the input in messages.
  FileFormat format = FileFormat::kRows;
  DType dtype = DType::kF32;
  Shape step_shape;
  int64_t row_size = 0;
  Split training;
  Split held_out;
  std::optional<ImageInput> images;

  // Counts the rows of `images`, and refuses too few.
  absl::Status CountImages(bool evaluates);
  int64_t batches() const { return training.rows / step_shape.front(); }
};

// `evaluation` is null when the job has none.
absl::StatusOr<InputData> OpenInputData(const proto::Input& input,
                                        const proto::Evaluation* evaluation,
                                        const std::filesystem::path& folder, DataFiles& files,
                                        ImageFolders& folders);

}  // namespace troupe
