// Preloaded, it makes the first fsync of a process take four seconds.

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <mutex>

extern "C" int fsync(int fd) {
  static std::once_flag first;
  std::call_once(first, [] {
    std::fputs("the disk is slow\n", stderr);
    sleep(4);
  });
  return static_cast<int>(syscall(SYS_fsync, fd));
}
