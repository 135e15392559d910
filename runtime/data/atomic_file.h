#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>
#include <utility>

#include "base/status.h"

namespace troupe {

// A file that appears at its path whole or not at all. Until Commit it is a temporary file beside
// that path, which the destructor removes, or after a kill the path's next writer. A symbolic link
// is followed and stays. A device or a pipe, such as /dev/null, is written directly. One thread at
// a time uses it.
class AtomicFile {
 public:
  // Refuses a path that cannot be written.
  static absl::StatusOr<std::unique_ptr<AtomicFile>> Create(const std::filesystem::path& path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  // Prepares for `size` bytes written in any order, so that a full disk or a pipe shows now.
  absl::Status Reserve(int64_t size);
  absl::Status WriteAt(int64_t offset, std::string_view bytes);
  // Writes after the furthest byte written so far.
  absl::Status Append(std::string_view bytes) { return WriteAt(size_, bytes); }
  // Flushes the file to the disk and gives it its name. Fails if any write has.
  absl::Status Commit();

 private:
  explicit AtomicFile(std::filesystem::path path) : path_(std::move(path)) {}

  // These two return an errno, or 0.
  int OpenDirectly();
  int OpenTemporary();
  absl::Status Fail(int error);

  std::filesystem::path path_;       // As the user gave it.
  std::filesystem::path target_;     // With links followed.
  std::filesystem::path temporary_;  // Empty when writing directly, and after Commit.
  int descriptor_ = -1;
  bool seekable_ = true;
  int64_t size_ = 0;
  absl::Status failure_;
};

// Makes a rename last through a power cut, where the file system can.
void SyncFolder(const std::filesystem::path& folder);

}  // namespace troupe
