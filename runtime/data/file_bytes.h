#pragma once

#include <cstddef>
#include <filesystem>
#include <string_view>
#include <utility>

#include "base/buffer.h"
#include "base/status.h"

namespace troupe {

// The contents of a file. Moving it keeps views of them valid. Errors leave out the file's name.
class FileBytes {
 public:
  // Maps a regular file that is not empty. Only the pages that are read come off the disk.
  static absl::StatusOr<FileBytes> Map(const std::filesystem::path& path);

  bool IsGzip() const { return view().starts_with("\x1F\x8B\x08"); }
  // Decompresses every member into memory.
  absl::StatusOr<FileBytes> Gunzip() const;

  std::string_view view() const { return {reinterpret_cast<const char*>(memory_.get()), size_}; }

 private:
  FileBytes(Buffer memory, size_t size) : memory_(std::move(memory)), size_(size) {}

  Buffer memory_;
  size_t size_;
};

}  // namespace troupe
