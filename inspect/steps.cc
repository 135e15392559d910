#include "inspect/steps.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

namespace troupe::inspect {
namespace {

std::map<int64_t, RankStep> WholeSteps(const RankTimeline& rank) {
  std::map<int64_t, RankStep> steps;
  std::map<int64_t, int64_t> finished;
  for (int index = 0; index < rank.firings.size(); ++index) {
    const Span& firing = rank.firings[index];
    RankStep& step =
        steps.try_emplace(firing.step, RankStep{firing.start, firing.start}).first->second;
    finished[firing.step] += firing.unfinished ? 0 : 1;
    if (rank.ActorOf(firing).stream != kCompute) continue;
    step.computes.push_back(index);
    step.end = std::max(step.end, firing.end);
  }
  double previous_end = std::numeric_limits<double>::lowest();
  for (auto& [number, step] : steps) {
    step.start = std::clamp(previous_end, step.start, step.end);
    previous_end = step.end;
  }
  int64_t planned = 0;
  for (const Actor& actor : rank.actors) planned += rank.FiringsInAStep(actor);
  std::erase_if(steps, [&](const auto& entry) {
    return finished[entry.first] != planned || entry.second.computes.empty();
  });
  return steps;
}

}  // namespace

std::vector<Step> MeasuredSteps(const Timeline& timeline) {
  std::map<int64_t, Step> found;
  for (const RankTimeline& rank : timeline) {
    for (auto& [number, step] : WholeSteps(rank)) found[number].ranks.push_back(std::move(step));
  }
  std::vector<Step> steps;
  for (auto& [number, step] : found) {
    if (step.ranks.size() == timeline.size()) steps.push_back({number, std::move(step.ranks)});
  }
  if (steps.size() > 1) steps.erase(steps.begin());
  return steps;
}

StepParts SplitStep(const Timeline& timeline, const Causes& causes, int rank,
                    const RankStep& step) {
  const RankTimeline& mine = timeline[rank];
  StepParts parts{.step_ms = (step.end - step.start) / 1000};
  const auto blame = [&](const Leg& leg) {
    const double milliseconds = (leg.end - leg.start) / 1000;
    if (leg.kind == Leg::Kind::kData) {
      parts.data_ms += milliseconds;
    } else if (leg.kind == Leg::Kind::kCommunication) {
      parts.communication_ms += milliseconds;
    } else if (leg.rank == rank) {
      parts.compute_ms += milliseconds;
    } else if (timeline[leg.rank].stage != mine.stage) {
      parts.bubble_ms += milliseconds;
    } else {
      parts.communication_ms += milliseconds;
      parts.late_peer_ms += milliseconds;
    }
  };
  double now = step.start;
  const auto work_until = [&](double time) {
    time = std::clamp(time, now, step.end);
    parts.compute_ms += (time - std::exchange(now, time)) / 1000;
  };
  const auto wait_until = [&](double time, int firing) {
    time = std::clamp(time, now, step.end);
    causes.Follow(rank, firing, std::exchange(now, time), time, blame);
  };
  for (const int firing : step.computes) {
    wait_until(mine.firings[firing].start, firing);
    for (const int op : causes.links(rank).Of(firing).ops) {
      if (!mine.OpOf(mine.ops[op]).is_collective()) continue;  // A loop issues its own.
      work_until(mine.ops[op].start);
      wait_until(mine.ops[op].end, firing);
    }
    work_until(mine.firings[firing].end);
  }
  return parts;
}

}  // namespace troupe::inspect
