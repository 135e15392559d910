#include "job/schedule/in_flight.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <utility>

namespace troupe {
namespace {

// How many micro-batches of a chunk may be between two of its passes.
struct Limit {
  int64_t to_backward = 1;
  int64_t to_weights = 0;  // From the forward pass. 0: weight gradients do not wait.
  int64_t backward_to_weights = 0;

  bool operator==(const Limit&) const = default;
};
using Limits = std::vector<Limit>;  // By chunk.

// Every schedule has two slots at each end of a transfer, and none may run further ahead.
std::vector<Work> WithTwoSlotsForTransfers(const std::vector<Work>& works) {
  std::vector<Work> limited = works;
  for (int reader = 0; reader < works.size(); ++reader) {
    for (const Work::Need& need : works[reader].needs) {
      const Work& source = works[need.work];
      if (source.once || works[reader].once || works[reader].kind == Work::Kind::kWeights) continue;
      const bool arrives = source.kind == Work::Kind::kTransfer;
      const int distance = std::abs(works[reader].depth - source.depth);
      if ((arrives || works[reader].kind == Work::Kind::kTransfer) && distance <= 1)
        limited[need.work].needs.push_back({reader, 2});
    }
  }
  return limited;
}

class Planner {
 public:
  explicit Planner(const PipelineModel& model)
      : model_(model),
        works_(WithTwoSlotsForTransfers(model.works)),
        count_(std::ssize(model.chunks)),
        by_stage_(model.fixed_bytes.size()) {
    for (int chunk = 0; chunk < count_; ++chunk)
      by_stage_[model.works[model.chunks[chunk].forward].stage].push_back(chunk);
  }

  const std::vector<std::vector<int>>& by_stage() const { return by_stage_; }

  // What keeps every stage busy: one for each chunk from this one to the last.
  Limits Whole() const {
    Limits limits;
    for (int chunk = 0; chunk < count_; ++chunk) limits.push_back({count_ - chunk});
    return limits;
  }

  // Each stage may hold all its chunks once for every stage, and shares that out among them.
  Limits Deferring(bool equally) const {
    Limits limits = Whole();
    for (const std::vector<int>& chunks : by_stage_) {
      int64_t weights = 0;
      for (const int chunk : chunks) weights += equally ? 1 : count_ - chunk;
      int64_t left = std::ssize(by_stage_) * std::ssize(chunks);
      for (auto chunk = chunks.rbegin(); chunk != chunks.rend(); ++chunk) {
        const int64_t weight = equally ? 1 : count_ - *chunk;
        const int64_t share = std::max<int64_t>(1, (2 * left * weight + weights) / (2 * weights));
        left -= share;
        weights -= weight;
        Limit& limit = limits[*chunk];
        limit.to_backward = std::min(limit.to_backward, share);
        if (!model_.chunks[*chunk].weights) continue;
        limit.to_weights = share;
        limit.backward_to_weights = chunks.size() == 1 ? share - limit.to_backward + 1 : share;
      }
    }
    return limits;
  }

  // Slots are fixed, so a stage needs room for the most that each of its chunks ever holds.
  double Bytes(size_t stage, const Limits& limits) const {
    const auto held = [&](int64_t limit) {
      return static_cast<double>(std::min(limit, model_.micro_batches));
    };
    double bytes = model_.fixed_bytes[stage];
    for (const int index : by_stage_[stage]) {
      const PipelineModel::Chunk& chunk = model_.chunks[index];
      const Limit& limit = limits[index];
      bytes += chunk.activation_bytes * held(limit.to_backward);
      if (limit.to_weights == 0) continue;
      bytes += chunk.weights_input_bytes * (held(limit.to_weights) - held(limit.to_backward)) +
               chunk.gradient_bytes * held(limit.backward_to_weights);
    }
    return bytes;
  }

  // Shortens the longest wait of a stage's weight gradients until it fits, or until none waits.
  void Fit(size_t stage, double memory_limit, Limits& limits) const {
    const std::vector<int>& chunks = by_stage_[stage];
    while (!chunks.empty() && Bytes(stage, limits) > memory_limit) {
      Limit& limit = limits[std::ranges::max(
          chunks, {}, [&](int chunk) { return limits[chunk].backward_to_weights; })];
      if (limit.backward_to_weights == 0) return;
      --limit.backward_to_weights;
      limit.to_weights =
          limit.backward_to_weights == 0
              ? 0
              : std::min(limit.to_weights, limit.to_backward + limit.backward_to_weights - 1);
    }
  }

  // Keeps the shorter of `best` and the order under these limits.
  void Try(const Limits& limits, ScheduleChoice& best) const {
    std::vector<Work> works = works_;
    std::vector<bool> defers;
    for (int index = 0; index < count_; ++index) {
      const PipelineModel::Chunk& chunk = model_.chunks[index];
      const Limit& limit = limits[index];
      // A chunk with no backward pass is held back by the end of the forward pass.
      const int end = chunk.backward.value_or(model_.chunks.back().forward);
      works[chunk.forward].needs.push_back({end, limit.to_backward});
      defers.push_back(limit.to_weights > 0);
      if (!chunk.weights) continue;
      if (defers.back()) {
        works[chunk.forward].needs.push_back({*chunk.weights, limit.to_weights});
        works[end].needs.push_back({*chunk.weights, limit.backward_to_weights});
      } else {
        Merge(*chunk.weights, end, works);
      }
    }
    WorkOrder order = ListSchedule(works, model_.micro_batches, model_.blocking);
    if (order.seconds < best.order.seconds) best = {std::move(order), std::move(defers)};
  }

 private:
  static void Merge(int part, int whole, std::vector<Work>& works) {
    const Work merged = std::exchange(works[part], {Work::Kind::kNothing});
    works[whole].seconds += merged.seconds;
    for (const Work::Need& need : merged.needs) {
      if (need.work != whole) works[whole].needs.push_back(need);
    }
    for (Work& work : works) {
      for (Work::Need& need : work.needs) {
        if (need.work == part) need.work = whole;
      }
    }
  }

  const PipelineModel& model_;
  const std::vector<Work> works_;
  const int64_t count_;
  std::vector<std::vector<int>> by_stage_;
};

ScheduleChoice NoChoice() { return {{.seconds = std::numeric_limits<double>::infinity()}}; }

}  // namespace

ScheduleChoice OneForwardOneBackward(const PipelineModel& model) {
  const Planner planner(model);
  ScheduleChoice best = NoChoice();
  const std::vector<int>& first = planner.by_stage()[0];
  if (first.size() > 1) {
    // The first stage is the fullest, and with several chunks it can often do with one fewer.
    Limits fewer = planner.Whole();
    fewer[first[1]].to_backward = std::max<int64_t>(fewer[first[1]].to_backward - 1, 1);
    planner.Try(fewer, best);
  }
  planner.Try(planner.Whole(), best);
  return best;
}

ScheduleChoice ZeroBubble(const PipelineModel& model, double memory_limit) {
  const Planner planner(model);
  ScheduleChoice best = NoChoice();
  Limits tried;
  for (const bool equally : {false, true}) {
    Limits limits = planner.Deferring(equally);
    for (size_t stage = 0; stage < model.fixed_bytes.size(); ++stage)
      planner.Fit(stage, memory_limit, limits);
    if (std::exchange(tried, limits) != limits) planner.Try(limits, best);
  }
  return best;
}

double OneForwardOneBackwardBytes(const PipelineModel& model) {
  const Planner planner(model);
  double most = 0;
  for (size_t stage = 0; stage < model.fixed_bytes.size(); ++stage)
    most = std::max(most, planner.Bytes(stage, planner.Whole()));
  return most;
}

}  // namespace troupe
