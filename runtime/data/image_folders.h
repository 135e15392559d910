// Lists folders of images that have a class in each subfolder.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/status.h"

namespace troupe {

struct ClassFolder {
  std::string name;
  std::filesystem::path path;
  std::vector<std::string> images;  // Relative to `path`, and sorted.
};

// Owns a job's listings, and reads each folder once however often it is named.
class ImageFolders {
 public:
  // The classes of `folder` in order of their names. At least one has an image. No image is opened.
  absl::StatusOr<const std::vector<ClassFolder>*> List(const std::filesystem::path& folder);

 private:
  std::map<std::filesystem::path, std::vector<ClassFolder>> listings_;
};

}  // namespace troupe
