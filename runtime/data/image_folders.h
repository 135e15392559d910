// Lists folders of images that have a class in each subfolder.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace troupe {

// By name, because opening a million files would take minutes, and would pass over damaged ones.
bool IsImageName(std::string_view name);

struct ClassFolder {
  std::string name;  // Printable, because it is shown and stored.
  std::filesystem::path path;
  std::vector<std::string> images;  // Relative to `path`, and sorted.
};

// Owns a job's listings, and reads each folder once however often it is named.
class ImageFolders {
 public:
  // The classes of `folder` in order of their names. At least one has an image. No image is opened.
  absl::StatusOr<const std::vector<ClassFolder>*> List(const std::filesystem::path& folder);

  // What each folder holds, and what in it may be a mistake.
  const std::vector<std::string>& notices() const { return notices_; }

 private:
  std::map<std::filesystem::path, std::vector<ClassFolder>> listings_;
  std::vector<std::string> notices_;
};

}  // namespace troupe
