// A buffer has one address for the whole step, although its instructions may run once for each
// micro-batch and other streams run beside the compute stream. So there are two orders here:
//
//   time      a firing's place in the plan's order, in which an actor appears once a micro-batch
//   position  an instruction's number, counted through the actors once
//
// A lifetime is a range of positions. It must cover every position that runs between a buffer's
// first use and its last, in any micro-batch, so that buffers whose ranges do not meet can share
// memory.

#include "job/lower/lifetimes.h"

#include <algorithm>
#include <utility>

#include "job/plan/plan.h"

namespace troupe {
namespace {

using proto::Actor;

// A firing's place in the order, and an instruction's number.
struct Moment {
  int time = 0;
  int position = 0;
  auto operator<=>(const Moment&) const = default;
};

class Timeline {
 public:
  explicit Timeline(const proto::Plan& plan)
      : plan_(plan),
        times_(plan.actor_size()),
        producers_(plan.registers_size()),
        consumers_(plan.registers_size()),
        windows_(plan.order_size()) {
    first_position_.push_back(0);
    for (int index = 0; index < plan.actor_size(); ++index) {
      const Actor& actor = plan.actor(index);
      first_position_.push_back(first_position_.back() + std::max(1, actor.instruction_size()));
      for (const int output : actor.output()) producers_[output] = index;
      for (const int input : actor.input()) consumers_[input].push_back(index);
    }
    for (int time = 0; time < plan.order_size(); ++time) {
      times_[plan.order(time)].push_back(time);
      if (time > 0 && plan.order(time) <= plan.order(time - 1)) turns_.push_back(time);
    }
    const std::vector<PlannedFiring> firings = FiringsOf(plan);
    for (const Actor::Stream stream : {Actor::COMMUNICATION, Actor::BACKGROUND}) {
      if (std::ranges::count(plan.actor(), stream, &Actor::stream) > 0)
        FindWindows(firings, stream);
    }
  }

  Lifetime Whole() const { return {0, first_position_.back()}; }
  int FirstPosition(int actor) const { return first_position_[actor]; }
  const std::vector<int>& TimesOf(int actor) const { return times_[actor]; }

  // The earliest and latest moment at which an instruction of the firing at `time` may run. Compute
  // runs just where the order has it. Communication runs anywhere within its window.
  Moment Earliest(int time, int position) const {
    if (IsCompute(time)) return {time, position};
    return {windows_[time].first, first_position_[plan_.order(windows_[time].first)]};
  }
  Moment Latest(int time, int position) const {
    if (IsCompute(time)) return {time, position};
    return {windows_[time].second, first_position_[plan_.order(windows_[time].second) + 1] - 1};
  }

  // Widens `lifetime` to every position that the order passes between two moments. Positions rise
  // with time except at a turn, so only the two ends and the two sides of each turn can be
  // extremes.
  void Cover(Moment from, Moment to, Lifetime& lifetime) const {
    lifetime.first = std::min(lifetime.first, from.position);
    lifetime.last = std::max(lifetime.last, to.position);
    for (auto turn = std::ranges::upper_bound(turns_, from.time);
         turn != turns_.end() && *turn <= to.time; ++turn) {
      lifetime.first = std::min(lifetime.first, first_position_[plan_.order(*turn)]);
      lifetime.last = std::max(lifetime.last, first_position_[plan_.order(*turn - 1) + 1] - 1);
    }
  }

 private:
  Actor::Stream StreamAt(int time) const { return plan_.actor(plan_.order(time)).stream(); }
  bool IsCompute(int time) const { return StreamAt(time) == Actor::COMPUTE; }

  // The latest firing on `stream` that the protocol makes this one wait for, or -1. A firing waits
  // for the producers of its inputs, and for the consumers of whichever earlier micro-batch had the
  // slot that it is about to fill.
  int LatestAwaited(const PlannedFiring& firing, Actor::Stream stream) const {
    int latest = -1;
    const auto consider = [&](int other, const proto::Register& through, int64_t piece) {
      if (plan_.actor(other).stream() != stream || piece < 0) return;
      latest =
          std::max(latest, through.per_micro_batch() ? times_[other][piece] : times_[other].back());
    };
    for (const int input : plan_.actor(firing.actor).input()) {
      consider(producers_[input], plan_.registers(input), firing.micro_batch);
    }
    for (const int output : plan_.actor(firing.actor).output()) {
      const proto::Register& through = plan_.registers(output);
      if (!through.per_micro_batch()) continue;
      for (const int consumer : consumers_[output]) {
        consider(consumer, through, firing.micro_batch - through.slots());
      }
    }
    return latest;
  }

  // A collective cannot start before the compute that it, or any earlier collective, waits for. It
  // has finished when a compute starts that waits for it or for any later collective. Both follow
  // because each stream runs in order.
  void FindWindows(const std::vector<PlannedFiring>& firings, Actor::Stream stream) {
    int earliest = 0;
    int unfinished = 0;
    for (int time = 0; time < firings.size(); ++time) {
      if (StreamAt(time) == stream) {
        earliest = std::max(earliest, LatestAwaited(firings[time], Actor::COMPUTE) + 1);
        windows_[time] = {earliest, plan_.order_size() - 1};
      } else if (IsCompute(time)) {
        const int finished = LatestAwaited(firings[time], stream);
        for (; unfinished <= finished; ++unfinished) {
          if (StreamAt(unfinished) == stream) windows_[unfinished].second = time - 1;
        }
      }
    }
  }

  const proto::Plan& plan_;
  std::vector<int> first_position_;
  std::vector<std::vector<int>> times_;
  std::vector<int> producers_;
  std::vector<std::vector<int>> consumers_;
  std::vector<int> turns_;  // The times at which the order goes back to an earlier actor.
  // For a firing that communicates, the first and last times that it may overlap.
  std::vector<std::pair<int, int>> windows_;
};

// An actor's first and last instruction that touch a buffer.
struct Use {
  int actor = 0;
  int first = 0;
  int last = 0;
};

std::vector<std::vector<Use>> UsesOf(const proto::Plan& plan, const Timeline& timeline) {
  std::vector<std::vector<Use>> uses(plan.buffer_size());
  for (int actor = 0; actor < plan.actor_size(); ++actor) {
    int position = timeline.FirstPosition(actor);
    for (const proto::Instruction& instruction : plan.actor(actor).instruction()) {
      const auto use = [&](int buffer) {
        std::vector<Use>& list = uses[buffer];
        if (list.empty() || list.back().actor != actor) list.push_back({actor, position});
        list.back().last = position;
      };
      for (const auto* operands : {&instruction.input(), &instruction.output()}) {
        for (const proto::Operand& operand : *operands) use(operand.buffer());
      }
      if (instruction.kernel().has_workspace()) use(instruction.kernel().workspace());
      ++position;
    }
  }
  return uses;
}

}  // namespace

std::vector<Lifetime> LifetimesOf(const proto::Plan& plan) {
  const Timeline timeline(plan);
  const std::vector<std::vector<Use>> uses = UsesOf(plan, timeline);
  std::vector<Lifetime> lifetimes(plan.buffer_size());
  for (int buffer = 0; buffer < plan.buffer_size(); ++buffer) {
    // Inputs load during the step before, at any point of it, so their memory is never shared.
    const auto prefetches = [&](const Use& use) {
      const Actor::Stream stream = plan.actor(use.actor).stream();
      return stream == Actor::LOADER || stream == Actor::UPLOAD;
    };
    if (uses[buffer].empty() || std::ranges::any_of(uses[buffer], prefetches)) {
      lifetimes[buffer] = timeline.Whole();
      continue;
    }
    const bool repeats = plan.buffer(buffer).per_micro_batch();
    for (int64_t piece = 0; piece < (repeats ? plan.micro_batches() : 1); ++piece) {
      Moment from{plan.order_size()};
      Moment to{-1};
      for (const Use& use : uses[buffer]) {
        const std::vector<int>& times = timeline.TimesOf(use.actor);
        from = std::min(from, timeline.Earliest(repeats ? times[piece] : times.front(), use.first));
        to = std::max(to, timeline.Latest(repeats ? times[piece] : times.back(), use.last));
      }
      timeline.Cover(from, to, lifetimes[buffer]);
    }
  }
  // What the prologue writes is carried from one step to the next.
  for (const proto::Instruction& instruction : plan.prologue()) {
    lifetimes[instruction.output(0).buffer()] = timeline.Whole();
  }
  return lifetimes;
}

}  // namespace troupe
