#include "job/schedule/list_scheduler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <queue>
#include <tuple>
#include <utility>

namespace troupe {
namespace {

using Kind = Work::Kind;
using Turn = WorkOrder::Turn;
constexpr double kNever = std::numeric_limits<double>::infinity();

// Lower is more urgent: `depth + slope * micro-batch`. A small slope fills the pipeline, and a
// large one finishes old micro-batches first.
struct Urgency {
  int64_t slope = 1;
  bool forward_first = false;
};
constexpr int64_t kOldestFirst = 1 << 20;
constexpr auto kUrgencies =
    std::to_array<Urgency>({{2}, {1}, {4}, {kOldestFirst}, {kOldestFirst, true}});

class Pipeline {
 public:
  Pipeline(std::span<const Work> works, int64_t micro_batches)
      : works_(works), count_(micro_batches), waiters_(works.size()), lanes_(works.size()) {
    for (const Work& work : works) stages_ = std::max({stages_, work.stage + 1, work.sender + 1});
    by_lane_.resize(stages_);
    for (int index = 0; index < works.size(); ++index) {
      if (works[index].kind == Kind::kNothing) continue;
      // A transfer has a lane of its own, after those of the stages.
      if (IsTransfer(index)) by_lane_.emplace_back();
      lanes_[index] =
          IsTransfer(index) ? static_cast<int>(by_lane_.size()) - 1 : works[index].stage;
      by_lane_[lanes_[index]].push_back(index);
      for (const Work::Need& need : works[index].needs) waiters_[need.work].push_back(index);
    }
  }

  // The turns in the order in which they start, if each work takes that many ticks.
  std::vector<Turn> Greedily(const std::vector<int64_t>& ticks, const Urgency& urgency) const {
    std::vector<int64_t> next(works_.size());
    for (size_t index = 0; index < works_.size(); ++index) {
      if (works_[index].once) next[index] = count_ - 1;
    }
    std::vector<bool> busy(by_lane_.size());
    std::priority_queue<std::pair<int64_t, int>, std::vector<std::pair<int64_t, int>>,
                        std::greater<>>
        ends;
    // The lanes that may have something to start. Transfers come out first.
    std::priority_queue<int> woken;
    for (int lane = 0; lane < by_lane_.size(); ++lane) woken.push(lane);
    std::vector<Turn> turns;
    for (int64_t now = 0; !woken.empty() || !ends.empty();) {
      if (!ends.empty() && (woken.empty() || ends.top().first == now)) {
        const int work = ends.top().second;
        now = ends.top().first;
        ends.pop();
        ++next[work];
        busy[lanes_[work]] = false;
        woken.push(lanes_[work]);
        for (const int waiter : waiters_[work]) woken.push(lanes_[waiter]);
        continue;
      }
      const int lane = woken.top();
      woken.pop();
      const std::optional<int> work = busy[lane] ? std::nullopt : MostUrgent(lane, next, urgency);
      if (!work) continue;
      busy[lane] = true;
      turns.push_back({*work, next[*work]});
      ends.emplace(now + ticks[*work], *work);
    }
    return turns;
  }

  // Times the turns with the works' real costs, and gives each transfer its place among them.
  WorkOrder Time(const std::vector<Turn>& turns, bool blocking) const {
    Times times = Replay(turns, false);
    if (blocking) PlaceTransfers(turns, times);
    WorkOrder order = {turns};
    std::ranges::stable_sort(order.turns, {}, [&](const Turn& turn) {
      return std::pair(times.start[IndexOf(turn)], !IsTransfer(turn.work));
    });
    order.seconds = blocking ? Replay(order.turns, true).last : times.last;
    return order;
  }

 private:
  struct Times {
    std::vector<double> start;  // By IndexOf.
    std::vector<double> end;
    double last = 0;
  };

  bool IsTransfer(int work) const { return works_[work].kind == Kind::kTransfer; }
  size_t IndexOf(const Turn& turn) const { return turn.work * count_ + turn.micro_batch; }

  // Calls visit(Turn) for each that this one waits for.
  template <typename Visit>
  void ForEachNeed(const Turn& turn, Visit visit) const {
    for (const Work::Need& need : works_[turn.work].needs) {
      if (turn.micro_batch >= need.lead && (!need.last_only || turn.micro_batch == count_ - 1))
        visit(Turn{need.work, turn.micro_batch - need.lead});
    }
  }

  std::optional<int> MostUrgent(int lane, const std::vector<int64_t>& next,
                                const Urgency& urgency) const {
    const auto rank = [&](int index) {
      const Work& work = works_[index];
      return std::tuple(
          work.kind == Kind::kWeights, urgency.forward_first && work.kind != Kind::kForward,
          work.depth * (urgency.slope == kOldestFirst ? -1 : 1) + urgency.slope * next[index],
          next[index]);
    };
    std::optional<int> best;
    for (const int index : by_lane_[lane]) {
      bool ready = next[index] < count_;
      ForEachNeed({index, next[index]},
                  [&](const Turn& needed) { ready &= next[needed.work] > needed.micro_batch; });
      if (ready && (!best || rank(index) < rank(*best))) best = index;
    }
    return best;
  }

  Times Replay(const std::vector<Turn>& turns, bool blocking) const {
    // Nothing takes no time at all, so that a turn starts after those that it needs have started.
    constexpr double kShortest = 1e-7;
    Times times = {std::vector<double>(works_.size() * count_),
                   std::vector<double>(works_.size() * count_)};
    std::vector<double> free(by_lane_.size());
    for (const Turn& turn : turns) {
      const Work& work = works_[turn.work];
      const bool blocks = blocking && IsTransfer(turn.work);
      double& first = free[blocks ? work.stage : lanes_[turn.work]];
      double& second = free[blocks ? work.sender : lanes_[turn.work]];
      double start = std::max(first, second);
      ForEachNeed(turn,
                  [&](const Turn& needed) { start = std::max(start, times.end[IndexOf(needed)]); });
      times.start[IndexOf(turn)] = start;
      first = second = times.end[IndexOf(turn)] =
          start + std::max({work.seconds, kShortest, start * 1e-12});
      times.last = std::max(times.last, first);
    }
    return times;
  }

  // Moves each transfer's start, up to that of its first reader, to where its stages wait least.
  void PlaceTransfers(const std::vector<Turn>& turns, Times& times) const {
    using Interval = std::pair<double, double>;
    std::vector<std::vector<Interval>> busy(stages_, {{-kNever, 0}});
    std::vector<double> needed_at(times.start.size(), kNever);
    for (const Turn& turn : turns) {
      const double start = times.start[IndexOf(turn)];
      if (!IsTransfer(turn.work))
        busy[works_[turn.work].stage].emplace_back(start, times.end[IndexOf(turn)]);
      ForEachNeed(turn, [&](const Turn& needed) {
        needed_at[IndexOf(needed)] = std::min(needed_at[IndexOf(needed)], start);
      });
    }
    for (std::vector<Interval>& stage : busy) stage.emplace_back(kNever, kNever);
    const auto next_on = [&](int stage, double time) {
      return std::ranges::lower_bound(busy[stage], time, {}, &Interval::first);
    };
    for (const Turn& turn : turns) {
      const Work& work = works_[turn.work];
      const size_t index = IndexOf(turn);
      if (!IsTransfer(turn.work)) continue;
      const auto waiting = [&](double time) {
        const auto here = next_on(work.stage, time);
        const auto there = next_on(work.sender, time);
        const double meeting = std::max((here - 1)->second, (there - 1)->second);
        return std::max(meeting - here->first, 0.0) + std::max(meeting - there->first, 0.0);
      };
      const bool follows = turn.micro_batch > 0 && !work.once;
      const double earliest = std::max(times.start[index], follows ? times.start[index - 1] : 0);
      double best = earliest;
      for (const int stage : {work.stage, work.sender}) {
        for (auto next = next_on(stage, earliest);
             next->first <= needed_at[index] && needed_at[index] < kNever; ++next) {
          if (std::pair(waiting(next->first), next->first) < std::pair(waiting(best), best))
            best = next->first;
        }
      }
      times.start[index] = best;
    }
  }

  const std::span<const Work> works_;
  const int64_t count_;
  int stages_ = 0;
  std::vector<std::vector<int>> waiters_;  // By work: those that need it.
  std::vector<int> lanes_;                 // By work.
  std::vector<std::vector<int>> by_lane_;
};

// Costs in whole ticks, of which a forward pass of mean length has `resolution`.
std::vector<int64_t> Ticks(std::span<const Work> works, double resolution) {
  double total = 0;
  double passes = 0;
  for (const Work& work : works) {
    if (work.kind != Kind::kForward || work.once) continue;
    total += work.seconds;
    ++passes;
  }
  constexpr double kMostTicks = 1e9;
  std::vector<int64_t> ticks;
  ticks.reserve(works.size());
  for (const Work& work : works) {
    const double exact = total > 0 ? work.seconds / total * passes * resolution : 0;
    const bool is_pass = work.kind != Kind::kTransfer && !work.once;
    ticks.push_back(std::llround(std::clamp(exact, is_pass ? 1.0 : 0.0, kMostTicks)));
  }
  return ticks;
}

}  // namespace

WorkOrder ListSchedule(std::span<const Work> works, int64_t micro_batches, bool blocking) {
  const Pipeline pipeline(works, micro_batches);
  WorkOrder best = {.seconds = kNever};
  // With exact costs, a stage starts a weight gradient just before more urgent work arrives. With
  // coarse ones the two are a tie, and the stage waits.
  for (const double resolution : {1, 64}) {
    // So long an order is mostly its steady state, where the choice matters least.
    constexpr int64_t kLong = 50'000;
    if (resolution > 1 && std::ssize(works) * micro_batches > kLong) break;
    const std::vector<int64_t> ticks = Ticks(works, resolution);
    for (const Urgency& urgency : kUrgencies) {
      WorkOrder order = pipeline.Time(pipeline.Greedily(ticks, urgency), blocking);
      if (order.seconds < best.seconds) best = std::move(order);
    }
  }
  return best;
}

}  // namespace troupe
