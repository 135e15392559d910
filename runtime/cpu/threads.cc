#include "runtime/cpu/threads.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <set>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "runtime/cpu/host_limits.h"
#include "runtime/cpu/openmp.h"

namespace troupe {
namespace {

// With fewer, a core is worth more to the kernels than to overlapping communication.
constexpr int kCoresToSpareOne = 4;

using Mask = std::array<cpu_set_t, 8>;  // One set holds 1,024 cores, and Linux allows 8,192.

// The cores that OMP_PROC_BIND or OMP_PLACES has OpenMP bind threads to. Empty if it binds none.
std::vector<int> OpenMpCores() {
  std::set<int> cores;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    cores.insert(ids.begin(), ids.end());
  }
  return {cores.begin(), cores.end()};
}

// 0 if it is unset or invalid, which OpenMP itself reports. Numbers after a comma are for nested
// teams.
int OmpNumThreads() {
  constexpr int kMostThreads = 1024;
  const char* const value = std::getenv("OMP_NUM_THREADS");
  const std::string_view list = value != nullptr ? value : "";
  int threads = 0;
  if (!absl::SimpleAtoi(list.substr(0, list.find(',')), &threads)) return 0;
  return std::clamp(threads, 0, kMostThreads);
}

}  // namespace

std::vector<int> AffinityCores() {
  if (std::vector<int> bound = OpenMpCores(); !bound.empty()) return bound;
  Mask mask = {};
  if (sched_getaffinity(getpid(), sizeof(mask), mask.data()) != 0) return {0};
  std::vector<int> cores;
  for (int core = 0; core < static_cast<int>(mask.size()) * CPU_SETSIZE; ++core) {
    if (CPU_ISSET_S(core, sizeof(mask), mask.data())) cores.push_back(core);
  }
  return cores;
}

void UndoOpenMpBinding() {
  const std::vector<int> cores = OpenMpCores();
  Mask mask = {};
  for (const int core : cores) CPU_SET_S(core, sizeof(mask), mask.data());
  if (!cores.empty()) sched_setaffinity(0, sizeof(mask), mask.data());
}

int HostCores() {
  const auto online = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  return std::max(1, std::min(online, ControlGroupCores().value_or(online)));
}

CoreShare ShareCores(const std::vector<std::vector<int>>& masks_on_host, int local_rank,
                     int host_cores) {
  std::map<int, int> ranks_on_core;
  for (const std::vector<int>& mask : masks_on_host) {
    for (const int core : mask) ++ranks_on_core[core];
  }
  const std::vector<int>& mask = masks_on_host[local_rank];
  const auto used_cores = static_cast<int>(ranks_on_core.size());
  double fair = 0;
  for (const int core : mask) fair += 1.0 / ranks_on_core[core];
  // A quota limits time and not placement, so the masks can cover more than may be used.
  if (used_cores > host_cores) fair = fair * host_cores / used_cores;
  const int cores = std::max(1, static_cast<int>(fair + 1e-6));  // Six sixths must make one.

  CoreShare share;
  share.spare_core = cores >= kCoresToSpareOne;
  share.threads = share.spare_core ? cores - 1 : cores;
  const int cores_each = host_cores / static_cast<int>(masks_on_host.size());
  const bool openmp_binds = !OpenMpCores().empty();
  if (mask.size() == 1 && 2 * used_cores <= host_cores && cores_each > 1) {
    share.notice =
        absl::StrCat("this rank is bound to one core, and ", host_cores - used_cores,
                     " of the host's ", host_cores, " cores are unused; to use them, ",
                     openmp_binds ? "check OMP_PLACES, and " : "",
                     "run mpirun with --bind-to none, or with --map-by slot:PE=", cores_each);
  }
  return share;
}

ThreadCount CountThreads(int flag, int share) {
  const int variable = OmpNumThreads();
  const int asked = flag > 0 ? flag : variable;
  const int wanted = asked > 0 ? asked : share;
  if (const int limit = omp_get_thread_limit(); wanted > limit) {
    return {limit,
            absl::StrCat("OMP_THREAD_LIMIT allows only ", limit, " of ", wanted, " threads")};
  }
  if (flag > 0 || wanted <= share + 1) return {wanted};
  return {wanted, absl::StrCat("OMP_NUM_THREADS gives each rank ", wanted,
                               " threads, which is more than its share of the cores, and slow")};
}

}  // namespace troupe
