#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>
#include <string_view>

#include "base/status.h"

namespace troupe {

struct Scalar {
  std::string_view tag;
  double value = 0;
};

// Writes scalars for TensorBoard.
class EventFile {
 public:
  // Adds a file to the folder, which it makes if need be. TensorBoard then forgets what older files
  // hold from `first_step` on, such as the steps that a resumed run repeats.
  static absl::StatusOr<EventFile> Create(const std::filesystem::path& folder, int64_t first_step);

  void Add(int64_t step, std::span<const Scalar> scalars);
  // Fails if any write has.
  absl::Status Close();

 private:
  void Write(int64_t step, int field, std::string_view content);

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace troupe
