// Preloaded, it fails the first $FAILED_READS reads of files whose path has $FAILING_FILE in it.

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>

extern "C" ssize_t pread(int fd, void* buf, size_t nbytes, off_t offset) {
  static std::atomic<int> failed = 0;
  const char* const file = std::getenv("FAILING_FILE");
  const char* const reads = std::getenv("FAILED_READS");
  std::error_code ignored;
  const std::string path =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored);
  if (file != nullptr && reads != nullptr && path.find(file) != std::string::npos &&
      failed++ < std::stoi(reads)) {
    errno = EIO;
    return -1;
  }
  return syscall(SYS_pread64, fd, buf, nbytes, offset);
}
