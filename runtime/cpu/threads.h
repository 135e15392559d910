// How many threads a rank should compute with. A "core" is what Linux schedules a thread on.
#pragma once

#include <string>
#include <vector>

namespace troupe {

// The cores that this process may run on, in rising order.
std::vector<int> AffinityCores();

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

}  // namespace troupe
