#include "job/search/auto_strategy.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "base/byte_size.h"
#include "job/plan/plan.h"
#include "job/report/forecast.h"
#include "job/report/format.h"
#include "job/search/candidates.h"
#include "job/search/estimate.h"

namespace troupe {
namespace {

struct Trial {
  Strategy strategy;
  Estimate estimate;
  int64_t peak_bytes = 0;
  double seconds = 0;
};

std::string Describe(const Trial& trial) {
  return absl::StrCat(ToString(trial.strategy), " (", FormatSeconds(trial.seconds), " a step, ",
                      FormatBytes(trial.peak_bytes), " on the fullest rank)");
}

Mesh MeshOf(const Strategy& strategy) { return strategy.mesh.value_or(Mesh()); }

// How unlike two strategies are in what decides their memory.
int Distance(const Strategy& a, const Strategy& b) {
  const Mesh first = MeshOf(a);
  const Mesh second = MeshOf(b);
  int distance = 0;
  for (const bool differs :
       {a.recompute != b.recompute, a.only_cheap != b.only_cheap, a.zero != b.zero,
        a.schedule != b.schedule, a.chunks != b.chunks, a.micro_batches != b.micro_batches,
        first.tensor != second.tensor, first.pipeline != second.pipeline,
        first.context != second.context, first.expert != second.expert}) {
    if (differs) ++distance;
  }
  return distance;
}

// How many plain plans take as long as this one. Its step is simulated firing by firing, and each
// of these kinds of parallelism about doubles a micro-batch's firings.
int EffortOf(const Strategy& strategy) {
  const Mesh mesh = MeshOf(strategy);
  int64_t firings = strategy.micro_batches.value_or(1);
  for (const bool doubles : {strategy.zero == 3, mesh.tensor > 1, mesh.context > 1})
    firings *= doubles ? 2 : 1;
  return 1 + static_cast<int>(firings / 400);
}

class StrategySearch {
 public:
  StrategySearch(const JobFile& file, const Strategy& fixed, int ranks, int64_t limit,
                 const Target& target, const SearchObserver& observer)
      : file_(file),
        fixed_(fixed),
        ranks_(ranks),
        limit_(limit),
        target_(target),
        observer_(observer),
        hardware_(fixed.hardware ? HardwareOf(*fixed.hardware, file.job.train().precision())
                                 : HardwareOf(file.job, target.device)) {}

  absl::StatusOr<ChosenStrategy> Run() {
    TROUPE_RETURN_IF_ERROR(EstimateAll());
    // A plan's time grows with the job, and all of them together should take seconds.
    const int budget = std::clamp(12'000 / std::max(file_.job.op_size(), 1), 3, 24);
    for (int left = budget, refusals = 0; left > 0 && refusals < kMostRefusals;) {
      if (observer_.wants_stop && observer_.wants_stop())
        return absl::CancelledError("stopped on request, while choosing a layout");
      Candidate* next = Next(left);
      if (next == nullptr) break;
      if (Try(*next)) {
        left -= EffortOf(next->strategy);
      } else {
        ++refusals;
      }
    }
    if (trials_.empty()) return first_failure_;
    return Conclude();
  }

 private:
  static constexpr int kMostRefusals = 16;

  struct Candidate {
    Strategy strategy;
    Estimate estimate;
    bool is_open = true;
  };

  absl::Status EstimateAll() {
    TROUPE_ASSIGN_OR_RETURN(Estimator estimate, Estimator::Of(file_, hardware_, target_.device));
    Strategy shared = fixed_;
    shared.hardware.reset();  // It is large, and there are many candidates.
    for (Strategy& strategy :
         Candidates(file_.job, shared, ranks_, hardware_.ranks_per_host, estimate)) {
      const Estimate guess = estimate(strategy);
      candidates_.push_back({std::move(strategy), guess});
    }
    if (candidates_.empty())
      return Refusal(file_.name, ": no layout of ", ranks_, " ranks suits its sbp");
    Report(absl::StrCat("--layout=auto has estimated ", candidates_.size(),
                        " layouts, and plans the most promising"));
    return absl::OkStatus();
  }

  // The estimate, scaled by how far off it was for the most similar strategy that has been planned.
  Estimate Corrected(const Candidate& candidate) const {
    if (trials_.empty()) return candidate.estimate;
    const Trial& like = *std::ranges::min_element(trials_, {}, [&](const Trial& trial) {
      return Distance(trial.strategy, candidate.strategy);
    });
    const auto scaled = [](double guess, double known, double guessed) {
      return guessed > 0 ? guess * known / guessed : known;
    };
    return {scaled(candidate.estimate.seconds, like.seconds, like.estimate.seconds),
            scaled(candidate.estimate.bytes, static_cast<double>(like.peak_bytes),
                   like.estimate.bytes)};
  }

  // Null once no candidate can be expected to beat the best so far.
  Candidate* Next(int plans_left) {
    // Estimates are off by about this much, so a candidate within it may still win.
    constexpr double kSlack = 1.1;
    double best_seconds = std::numeric_limits<double>::infinity();
    for (const Trial& trial : trials_) {
      if (trial.peak_bytes <= limit_) best_seconds = std::min(best_seconds, trial.seconds);
    }
    const bool has_fit = best_seconds < std::numeric_limits<double>::infinity();
    // With few plans left and none that fits, one that surely fits beats one that may be faster.
    const double room =
        static_cast<double>(limit_) * (has_fit || plans_left > 3 ? 1 : 0.55 + 0.1 * plans_left);
    Candidate* fastest = nullptr;
    Candidate* smallest = nullptr;
    Estimate least = {best_seconds * kSlack, std::numeric_limits<double>::infinity()};
    for (Candidate& candidate : candidates_) {
      if (!candidate.is_open) continue;
      // Only a first plan, or the hope of a first one that fits, is worth going over the budget.
      const bool is_too_costly = !trials_.empty() && EffortOf(candidate.strategy) > plans_left;
      if (is_too_costly && has_fit) continue;
      const Estimate expected = Corrected(candidate);
      if (is_too_costly && expected.bytes > room) continue;
      if (expected.bytes <= room && expected.seconds < least.seconds) {
        least.seconds = expected.seconds;
        fastest = &candidate;
      }
      if (expected.bytes < least.bytes) {
        least.bytes = expected.bytes;
        smallest = &candidate;
      }
    }
    if (fastest != nullptr || has_fit) return fastest;
    const bool is_hopeless = trials_.size() >= 2 && least.bytes > 2 * static_cast<double>(limit_);
    return is_hopeless ? nullptr : smallest;
  }

  // Returns whether the strategy could be planned.
  bool Try(Candidate& candidate) {
    candidate.is_open = false;
    Strategy strategy = candidate.strategy;
    strategy.hardware = fixed_.hardware;
    if (strategy.schedule && limit_ != INT64_MAX) strategy.memory_limit = limit_;
    absl::StatusOr<JobFile> file = WithStrategy(file_, strategy, hardware_);
    const bool is_annotated = file.ok();
    const absl::StatusOr<Forecast> forecast =
        is_annotated ? MakeForecast(*std::move(file), ranks_, target_, PlanDetail::kStepAndMemory)
                     : file.status();
    if (forecast.ok()) {
      Report("planned " + Describe(trials_.emplace_back(std::move(strategy), candidate.estimate,
                                                        PeakBytes(forecast->FullestPlan()),
                                                        forecast->step_seconds)));
      return true;
    }
    first_failure_.Update(forecast.status());
    // A job that refuses micro-batches refuses them on any mesh, and else the mesh is to blame.
    const auto repeats = [&](const Strategy& each) {
      return !fixed_.micro_batches && each.micro_batches > 1;
    };
    const bool blames_count = is_annotated && repeats(strategy);
    const std::string mesh = ToString(MeshOf(strategy));
    for (Candidate& other : candidates_) {
      if (blames_count ? repeats(other.strategy) : ToString(MeshOf(other.strategy)) == mesh)
        other.is_open = false;
    }
    return false;
  }

  absl::StatusOr<ChosenStrategy> Conclude() {
    std::ranges::stable_sort(trials_, {}, &Trial::seconds);
    const auto fits = [&](const Trial& trial) { return trial.peak_bytes <= limit_; };
    const auto best = std::ranges::find_if(trials_, fits);
    if (best == trials_.end()) {
      const Trial& smallest = *std::ranges::min_element(trials_, {}, &Trial::peak_bytes);
      return Refusal("no layout fits --memory_limit=", FormatBytes(limit_),
                     ": the smallest is over by ", FormatBytes(smallest.peak_bytes - limit_),
                     ", and is ", Describe(smallest), ". Use more ranks or a smaller batch");
    }
    std::string why = absl::StrCat("chose ", Describe(*best), ": the fastest modelled step",
                                   limit_ == INT64_MAX ? "" : " within " + FormatBytes(limit_),
                                   " of ", trials_.size(), " plans tried");
    if (best != trials_.begin())
      absl::StrAppend(&why, "\n  faster but too large: ", Describe(trials_[0]));
    if (const auto next = std::find_if(best + 1, trials_.end(), fits); next != trials_.end()) {
      absl::StrAppend(&why, "\n  next best: ", Describe(*next));
    }
    return ChosenStrategy{best->strategy, std::move(why)};
  }

  void Report(const std::string& line) const {
    if (observer_.progress) observer_.progress(line);
  }

  const JobFile& file_;
  const Strategy& fixed_;
  const int ranks_;
  const int64_t limit_;
  const Target& target_;
  const SearchObserver& observer_;
  const Hardware hardware_;
  std::vector<Candidate> candidates_;
  std::vector<Trial> trials_;
  absl::Status first_failure_;
};

}  // namespace

absl::StatusOr<ChosenStrategy> SearchStrategies(const JobFile& file, const Strategy& fixed,
                                                int ranks, int64_t memory_limit,
                                                const Target& target,
                                                const SearchObserver& observer) {
  return StrategySearch(file, fixed, ranks, memory_limit, target, observer).Run();
}

}  // namespace troupe
