#include "runtime/cpu/parallel.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <numeric>
#include <thread>

namespace troupe {
namespace {

// A few microseconds of work, which is what it costs to start and join a team.
constexpr int64_t kElementsPerPart = 16384;
constexpr int kMaxParts = 512;

// Waits while `value` is `old`. Kernels follow one another faster than a thread wakes, so it does
// not sleep at once. It yields meanwhile, as the thread that it waits for may need this very core.
template <typename T>
void AwaitChange(const std::atomic<T>& value, T old) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
  while (value == old && std::chrono::steady_clock::now() < end) std::this_thread::yield();
  value.wait(old);
}

// OpenMP's team waits for every thread at the end of every kernel, so a step collapses when another
// program holds one of the cores. Here the leader does each part that its helper has not begun.
class Team {
 public:
  Team() = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() {
    for (Helper& helper : helpers_) Offer(helper, Offered::kEnd);
  }

  int size() const { return size_; }
  void Resize(int threads) {
    size_ = threads;
    while (std::ssize(helpers_) < threads - 1) {
      Helper& helper = helpers_.emplace_back();
      helper.part = static_cast<int>(helpers_.size());
      helper.thread = std::jthread([this, &helper] {
        while (helper.offered != Offered::kEnd) {
          AwaitChange(helper.offered, Offered::kNothing);
          TakePartOf(helper);
        }
      });
    }
  }

  void Run(int parts, absl::FunctionRef<void(int)> body) {
    body_ = &body;
    unfinished_ = parts - 1;
    for (int index = 0; index < parts - 1; ++index) Offer(helpers_[index], Offered::kPart);
    body(0);
    for (int index = 0; index < parts - 1; ++index) TakePartOf(helpers_[index]);
    while (const int left = unfinished_) AwaitChange(unfinished_, left);
    body_ = nullptr;
  }

 private:
  enum class Offered : int { kNothing, kPart, kEnd };  // NOLINT(performance-enum-size): a futex.
  struct alignas(64) Helper {
    std::atomic<Offered> offered = Offered::kNothing;
    int part = 0;
    std::jthread thread;
  };

  static void Offer(Helper& helper, Offered what) {
    helper.offered = what;
    helper.offered.notify_one();
  }

  // Unless another thread has.
  void TakePartOf(Helper& helper) {
    Offered expected = Offered::kPart;
    if (!helper.offered.compare_exchange_strong(expected, Offered::kNothing)) return;
    (*body_)(helper.part);
    if (--unfinished_ == 0) unfinished_.notify_one();
  }

  int size_ = 1;
  const absl::FunctionRef<void(int)>* body_ = nullptr;
  std::atomic<int> unfinished_ = 0;
  std::deque<Helper> helpers_;  // Last, so that they have ended before the rest goes.
};

Team& OwnTeam() {
  thread_local Team team;
  return team;
}

}  // namespace

int TeamSize() { return OwnTeam().size(); }

void SetTeamSize(int threads) { OwnTeam().Resize(threads); }

void RunParts(int parts, absl::FunctionRef<void(int)> body) {
  if (parts > 1) return OwnTeam().Run(parts, body);
  body(0);
}

void RunTasks(int64_t tasks, int parts, absl::FunctionRef<void(int64_t, int)> body) {
  std::atomic<int64_t> next = 0;
  RunParts(parts, [&](int part) {
    for (int64_t task = next++; task < tasks; task = next++) body(task, part);
  });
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
