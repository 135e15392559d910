#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "base/buffer.h"
#include "base/status.h"

namespace troupe {

// A regular file that any thread may read parts of for as long as a run lasts. It is read with
// pread, because a mapping would turn a shortened file or a failing disk into SIGBUS.
//
// An error that may pass, as a network file system's often does, is tried again for a second or two
// and is then kUnavailable. Errors leave out the file's name.
class InputFile {
 public:
  // Refuses an empty file.
  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path);
  // For contents that are in memory, such as a decompressed file's.
  static InputFile InMemory(Buffer contents, int64_t size);
  // The same for bytes that outlive the result.
  static InputFile Viewing(std::string_view contents);

  int64_t size() const { return size_; }
  // The range lies inside size().
  absl::Status ReadAt(int64_t offset, int64_t count, void* out) const;
  // Gives fewer than `most` bytes where the file ends sooner.
  absl::StatusOr<std::string> Read(int64_t offset, int64_t most) const;

  // Maps the file, for a reader whose accesses are too scattered for a system call each.
  absl::Status Map();
  // Of a file that is mapped or in memory, once it has been seen not to have changed.
  absl::StatusOr<std::string_view> Contents() const;

  // The XXH64 of a range. Of one that is longer than `budget` bytes, it hashes the length and
  // evenly spaced samples of that many bytes in all.
  absl::StatusOr<uint64_t> Fingerprint(int64_t offset, int64_t count, int64_t budget) const;

 private:
  using Descriptor = std::shared_ptr<const int>;

  // The descriptor that was kept, or else a new one of the same file.
  absl::StatusOr<Descriptor> Reopen() const;

  std::filesystem::path path_;  // Empty for contents in memory.
  int64_t size_ = 0;
  uint64_t inode_ = 0;
  Descriptor descriptor_;
  Buffer memory_;
  const char* contents_ = nullptr;
};

// How much a fingerprint reads of all of a job's data, and of all of its weights.
inline constexpr int64_t kFingerprintBytes = int64_t{64} << 20U;

}  // namespace troupe
