#include "runtime/cpu/parallel.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

// As the OpenMP standard declares them. <omp.h> is private to GCC, so clang-tidy cannot read it.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int omp_get_max_threads();
int omp_get_num_places();
int omp_get_place_num_procs(int place);
void omp_get_place_proc_ids(int place, int* ids);
int omp_get_thread_limit();
void omp_set_dynamic(int enabled);
void omp_set_max_active_levels(int levels);
void omp_set_num_threads(int threads);
}
// NOLINTEND(readability-identifier-naming)

namespace troupe {
namespace {

// A few microseconds of work, which is what it costs to start and join a team.
constexpr int64_t kElementsPerPart = 16384;
constexpr int kMaxParts = 512;

}  // namespace

int TeamSize() { return omp_get_max_threads(); }

void SetTeamSize(int threads) {
  omp_set_dynamic(0);
  omp_set_max_active_levels(1);
  omp_set_num_threads(threads);
}

int TeamSizeLimit() { return omp_get_thread_limit(); }

std::vector<int> OpenMpCores() {
  std::set<int> cores;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    cores.insert(ids.begin(), ids.end());
  }
  return {cores.begin(), cores.end()};
}

void RunParts(int parts, absl::FunctionRef<void(int)> body) {
  if (parts == 1) {
    body(0);
    return;
  }
  // Always the whole team: libgomp ends the threads that a smaller team leaves idle.
#pragma omp parallel for schedule(static, 1)
  for (int part = 0; part < parts; ++part) body(part);
}

int PartsFor(int64_t count, int64_t cost) {
  const int64_t useful = std::min(count, count * cost / kElementsPerPart);
  return useful <= 1 ? 1 : static_cast<int>(std::min<int64_t>({useful, TeamSize(), kMaxParts}));
}

void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> body) {
  if (count == 0) return;
  const int parts = PartsFor(count, cost);
  if (parts == 1) {  // The scalars of a loop's condition come here on every iteration.
    body(0, count);
    return;
  }
  RunParts(parts, [&](int part) { body(count * part / parts, count * (part + 1) / parts); });
}

double ParallelSum(int64_t count, int64_t cost, absl::FunctionRef<double(int64_t, int64_t)> body) {
  if (count == 0) return 0;
  const int parts = PartsFor(count, cost);
  std::array<double, kMaxParts> sums;
  RunParts(parts,
           [&](int part) { sums[part] = body(count * part / parts, count * (part + 1) / parts); });
  return std::accumulate(sums.begin(), sums.begin() + parts, 0.0);
}

}  // namespace troupe
