#include "runtime/data/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <system_error>
#include <thread>
#include <utility>

namespace troupe {
namespace {

// Whether the error says nothing about the file itself.
bool MayPass(int error) {
  constexpr std::array kLasting = {ENOENT, ENOTDIR, EISDIR, EACCES, EPERM,
                                   ELOOP,  ENXIO,   ENODEV, EINVAL, ENAMETOOLONG};
  return std::ranges::count(kLasting, error) == 0;
}

absl::Status CannotRead(int error) {
  if (error == ENOENT) return Refusal("does not exist");
  return {MayPass(error) ? absl::StatusCode::kUnavailable : absl::StatusCode::kInvalidArgument,
          absl::StrCat("cannot be read: ", std::generic_category().message(error))};
}

// `call` is a system call, which returns -1 when it fails.
template <typename Call>
absl::StatusOr<int64_t> WithRetries(Call call) {
  constexpr std::chrono::milliseconds kLongestPause(800);
  for (std::chrono::milliseconds pause(50);; pause *= 2) {
    if (const int64_t result = TEMP_FAILURE_RETRY(call()); result >= 0) return result;
    if (!MayPass(errno) || pause > kLongestPause) return CannotRead(errno);
    std::this_thread::sleep_for(pause);
  }
}

absl::StatusOr<std::shared_ptr<const int>> OpenDescriptor(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  TROUPE_ASSIGN_OR_RETURN(const int64_t descriptor, WithRetries([&] {
                            return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
                          }));
  return std::shared_ptr<const int>(new int(static_cast<int>(descriptor)), [](const int* owned) {
    close(*owned);
    delete owned;
  });
}

absl::StatusOr<struct stat> StatusOf(int descriptor) {
  struct stat status{};
  TROUPE_RETURN_IF_ERROR(WithRetries([&] { return fstat(descriptor, &status); }).status());
  return status;
}

// A job may have more files than a process has descriptors, and sockets need theirs too. New
// descriptors get the lowest free number, so that number tells how many are in use.
bool MayKeep(int descriptor) {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 && descriptor < limit.rlim_cur / 4;
}

absl::Status Changed(std::string_view how) {
  return absl::DataLossError(absl::StrCat("changed during the run: ", how));
}

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const std::filesystem::path& path) {
  TROUPE_ASSIGN_OR_RETURN(const Descriptor descriptor, OpenDescriptor(path));
  TROUPE_ASSIGN_OR_RETURN(const struct stat status, StatusOf(*descriptor));
  if (S_ISDIR(status.st_mode)) return Refusal("is a directory, not a file");
  if (!S_ISREG(status.st_mode)) return Refusal("is a pipe or a device; save it to a file first");
  if (status.st_size == 0) return Refusal("is empty");
  InputFile file;
  file.path_ = path;
  file.size_ = status.st_size;
  file.inode_ = status.st_ino;
  if (MayKeep(*descriptor)) file.descriptor_ = descriptor;
  return file;
}

InputFile InputFile::InMemory(Buffer contents, int64_t size) {
  InputFile file = Viewing({reinterpret_cast<char*>(contents.get()), static_cast<size_t>(size)});
  file.memory_ = std::move(contents);
  return file;
}

InputFile InputFile::Viewing(std::string_view contents) {
  InputFile file;
  file.contents_ = contents.data();
  file.size_ = std::ssize(contents);
  return file;
}

absl::StatusOr<InputFile::Descriptor> InputFile::Reopen() const {
  if (descriptor_ != nullptr) return descriptor_;
  absl::StatusOr<Descriptor> descriptor = OpenDescriptor(path_);
  if (absl::IsInvalidArgument(descriptor.status())) {
    return Changed(absl::StrCat("it now ", descriptor.status().message()));
  }
  TROUPE_RETURN_IF_ERROR(descriptor.status());
  TROUPE_ASSIGN_OR_RETURN(const struct stat status, StatusOf(**descriptor));
  if (status.st_ino != inode_) return Changed("another file has taken its name");
  return descriptor;
}

absl::Status InputFile::ReadAt(int64_t offset, int64_t count, void* out) const {
  if (count == 0) return absl::OkStatus();
  if (path_.empty()) {
    std::memcpy(out, contents_ + offset, count);
    return absl::OkStatus();
  }
  TROUPE_ASSIGN_OR_RETURN(const Descriptor descriptor, Reopen());
  for (int64_t done = 0; done < count;) {
    TROUPE_ASSIGN_OR_RETURN(const int64_t got, WithRetries([&] {
                              return pread(*descriptor, static_cast<char*>(out) + done,
                                           count - done, offset + done);
                            }));
    if (got == 0) return Changed(absl::StrCat("it is now shorter than its ", size_, " bytes"));
    done += got;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::Read(int64_t offset, int64_t most) const {
  std::string bytes(std::clamp<int64_t>(size_ - offset, 0, most), '\0');
  TROUPE_RETURN_IF_ERROR(ReadAt(offset, std::ssize(bytes), bytes.data()));
  return bytes;
}

absl::Status InputFile::Map() {
  if (contents_ != nullptr) return absl::OkStatus();
  TROUPE_ASSIGN_OR_RETURN(const Descriptor descriptor, Reopen());
  void* const address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, *descriptor, 0);
  if (address == MAP_FAILED) return CannotRead(errno);
  memory_ = {static_cast<std::byte*>(address),
             [size = size_](std::byte* start) { munmap(start, size); }};
  contents_ = static_cast<const char*>(address);
  return absl::OkStatus();
}

absl::StatusOr<std::string_view> InputFile::Contents() const {
  if (!path_.empty()) {
    if (contents_ == nullptr) return absl::InternalError("is not mapped");
    char last = 0;
    TROUPE_RETURN_IF_ERROR(ReadAt(size_ - 1, 1, &last));
  }
  return std::string_view(contents_, size_);
}

absl::StatusOr<uint64_t> InputFile::Fingerprint(int64_t offset, int64_t count,
                                                int64_t budget) const {
  constexpr int64_t kLongestPiece = int64_t{64} << 10U;
  const std::unique_ptr<XXH64_state_t, decltype(&XXH64_freeState)> hash(XXH64_createState(),
                                                                        XXH64_freeState);
  const bool is_whole = count <= budget;
  XXH64_reset(hash.get(), is_whole ? 0 : count);
  // Samples include both ends of the range, so there are at least two.
  std::string piece(std::clamp<int64_t>(is_whole ? count : budget / 2, 1, kLongestPiece), '\0');
  const int64_t length = std::ssize(piece);
  const int64_t pieces = is_whole ? (count + length - 1) / length : budget / length;
  const int64_t spacing = is_whole || pieces < 2 ? length : (count - length) / (pieces - 1);
  for (int64_t index = 0; index < pieces; ++index) {
    const int64_t start = !is_whole && index + 1 == pieces ? count - length : index * spacing;
    const int64_t taken = std::min(length, count - start);
    TROUPE_RETURN_IF_ERROR(ReadAt(offset + start, taken, piece.data()));
    XXH64_update(hash.get(), piece.data(), taken);
  }
  return XXH64_digest(hash.get());
}

}  // namespace troupe
