// How many threads a rank should compute with. A "core" is what Linux schedules a thread on.
#pragma once

#include <string>
#include <vector>

namespace troupe {

// The cores that this process may run on, in rising order.
std::vector<int> AffinityCores();

// When OpenMP binds threads, it binds the process's first one to a single core as it loads, and
// every later thread would inherit that. This gives the calling thread all of AffinityCores again.
void UndoOpenMpBinding();

// The host's online cores, or fewer if a control group's cpuset or CPU quota says so.
int HostCores();

struct CoreShare {
  int threads = 1;
  // Whether one core of the share is left out of `threads`, for the communication thread.
  bool spare_core = false;
  // For the user, when the rank is bound to one core while half of the host or more lies idle.
  std::string notice;
};

// Divides each core evenly among the ranks whose masks hold it, and keeps the total within
// `host_cores`. `masks_on_host` has the AffinityCores of each rank on this host.
CoreShare ShareCores(const std::vector<std::vector<int>>& masks_on_host, int local_rank,
                     int host_cores);

struct ThreadCount {
  int threads = 1;
  std::string notice;
};

// What --threads asks for unless it is 0, or else OMP_NUM_THREADS, or else the rank's share. It is
// never more than OMP_THREAD_LIMIT.
ThreadCount CountThreads(int flag, int share);

}  // namespace troupe
