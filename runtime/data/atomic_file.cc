#include "runtime/data/atomic_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <string>
#include <system_error>

#include "absl/strings/strip.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

// Unlike fs::canonical, also follows a link to a file that does not exist yet.
fs::path FollowLinks(fs::path path, std::error_code& error) {
  while (true) {
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (not_a_link) return fs::absolute(path, error);
    path = path.parent_path() / next;
  }
}

constexpr std::string_view kTemporarySuffix = ".tmp";

// A writer locks its temporary file, so one that can be locked was left by a killed process.
void RemoveAbandoned(const fs::path& folder, std::string_view prefix) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    std::string_view numbers = name;
    if (!absl::ConsumePrefix(&numbers, prefix) ||
        !absl::ConsumeSuffix(&numbers, kTemporarySuffix) || std::ranges::count(numbers, '-') != 1 ||
        numbers.find_first_not_of("0123456789-") != std::string_view::npos) {
      continue;
    }
    // NFS gives an exclusive lock only to a descriptor that may write.
    const int descriptor =
        open(entry->path().c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (descriptor < 0) continue;
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) unlink(entry->path().c_str());
    close(descriptor);
  }
}

// False if another writer took the new file for abandoned before it could be locked. Where the
// file system has no locks, nothing is ever taken for abandoned.
bool Hold(int descriptor) {
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0) return errno != EWOULDBLOCK;
  struct stat status{};
  return fstat(descriptor, &status) != 0 || status.st_nlink > 0;
}

bool IsOutOfSpace(int error) { return error == ENOSPC || error == EDQUOT || error == EFBIG; }

std::string CannotWrite(const fs::path& path, int error) {
  return absl::StrCat(path.native(), ": cannot be written: ",
                      error == ESPIPE ? "it is a pipe or a terminal, and a file is needed"
                                      : std::generic_category().message(error));
}

}  // namespace

void SyncFolder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

absl::StatusOr<std::unique_ptr<AtomicFile>> AtomicFile::Create(const fs::path& path) {
  std::error_code status_error;
  const fs::file_status status = fs::status(path, status_error);
  // Among these errors is a loop of links, which FollowLinks must not meet.
  if (!fs::status_known(status)) return Refusal(CannotWrite(path, status_error.value()));
  std::unique_ptr<AtomicFile> file(new AtomicFile(path));
  const bool replaceable = !fs::exists(status) || fs::is_regular_file(status);
  if (const int error = replaceable ? file->OpenTemporary() : file->OpenDirectly(); error != 0) {
    return Refusal(CannotWrite(path, error));
  }
  if (fs::is_regular_file(status)) {
    // A private file stays private. Some file systems have no permissions, which is no error.
    fs::permissions(file->temporary_, status.permissions(), status_error);
  }
  return file;
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

int AtomicFile::OpenDirectly() {
  // O_NONBLOCK makes a pipe with no reader an error rather than a silent wait.
  descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
  if (descriptor_ < 0 || fcntl(descriptor_, F_SETFL, 0) != 0) return errno;
  seekable_ = lseek(descriptor_, 0, SEEK_CUR) >= 0;
  return 0;
}

int AtomicFile::OpenTemporary() {
  constexpr size_t kLongestStem = 200;  // Leaves room for the suffix in a name of 255 bytes.
  std::error_code error;
  target_ = FollowLinks(path_, error);
  if (error) return error.value();
  const std::string prefix =
      absl::StrCat(".", target_.filename().native().substr(0, kLongestStem), ".");
  RemoveAbandoned(target_.parent_path(), prefix);
  for (int attempt = 0;; ++attempt) {
    const fs::path temporary =
        target_.parent_path() / absl::StrCat(prefix, getpid(), "-", attempt, kTemporarySuffix);
    descriptor_ = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ < 0 && errno != EEXIST) return errno;
    if (descriptor_ < 0) continue;
    if (Hold(descriptor_)) {
      temporary_ = temporary;
      return 0;
    }
    close(descriptor_);
  }
}

absl::Status AtomicFile::Fail(int error) {
  failure_.Update(
      {IsOutOfSpace(error) ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kUnavailable,
       CannotWrite(path_, error)});
  return failure_;
}

absl::Status AtomicFile::Reserve(int64_t size) {
  if (!seekable_) return Refusal(CannotWrite(path_, ESPIPE));
  if (temporary_.empty() || size == 0) return absl::OkStatus();
  // Where the file system cannot reserve, a full disk shows when it is written.
  const bool failed = fallocate(descriptor_, FALLOC_FL_KEEP_SIZE, 0, size) != 0;
  if (failed && IsOutOfSpace(errno)) return Fail(errno);
  return absl::OkStatus();
}

absl::Status AtomicFile::WriteAt(int64_t offset, std::string_view bytes) {
  constexpr ssize_t kLargeWrite = 256 << 10;
  if (!seekable_ && offset != size_) return Fail(ESPIPE);
  while (!bytes.empty()) {
    const ssize_t written = seekable_ ? pwrite(descriptor_, bytes.data(), bytes.size(), offset)
                                      : write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return Fail(errno);
    // The disk then works while the rest is written, and not only in Commit. It is only advice.
    if (written >= kLargeWrite)
      sync_file_range(descriptor_, offset, written, SYNC_FILE_RANGE_WRITE);
    bytes.remove_prefix(written);
    offset += written;
    size_ = std::max(size_, offset);
  }
  return absl::OkStatus();
}

absl::Status AtomicFile::Commit() {
  TROUPE_RETURN_IF_ERROR(failure_);
  if (!temporary_.empty()) {
    // The lock, and so the descriptor, must last until the file has its name.
    if (fsync(descriptor_) != 0 || std::rename(temporary_.c_str(), target_.c_str()) != 0) {
      return Fail(errno);
    }
    temporary_.clear();
    SyncFolder(target_.parent_path());
  }
  return close(std::exchange(descriptor_, -1)) == 0 ? absl::OkStatus() : Fail(errno);
}

}  // namespace troupe
