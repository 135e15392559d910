#include "job/search/auto_strategy.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "base/byte_size.h"
#include "job/plan/plan.h"
#include "job/report/forecast.h"
#include "job/report/format.h"
#include "job/search/annotate.h"

namespace troupe {
namespace {

struct Trial {
  Strategy strategy;
  int64_t peak_bytes = 0;
  double seconds = 0;
};

std::string Describe(const Trial& trial) {
  return absl::StrCat(ToString(trial.strategy), " (", FormatSeconds(trial.seconds), " a step, ",
                      FormatBytes(trial.peak_bytes), " on the fullest rank)");
}

class Search {
 public:
  Search(const JobFile& file, const Strategy& fixed, int ranks, int64_t limit, const Target& target)
      : file_(file), job_(file.job), fixed_(fixed), ranks_(ranks), limit_(limit), target_(target) {}

  absl::StatusOr<ChosenStrategy> Run() {
    for (const std::optional<Mesh>& mesh : Meshes()) Explore(mesh);
    if (trials_.empty()) return first_failure_;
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

 private:
  std::vector<std::optional<Mesh>> Meshes() const {
    if (!job_.placement().empty()) return {std::nullopt};
    std::vector<std::optional<Mesh>> meshes;
    // Tensor parallelism talks in every layer, so it stays within a host.
    const int most_tensor = std::min(ranks_, HardwareOf(target_.device).ranks_per_host);
    for (int pipeline = 1; pipeline <= ranks_; ++pipeline) {
      for (int tensor = 1; tensor <= most_tensor; ++tensor) {
        if (ranks_ % (int64_t{pipeline} * tensor) != 0) continue;
        const Mesh mesh{ranks_ / pipeline / tensor, tensor, pipeline};
        if (AcceptsMesh(job_, mesh)) meshes.emplace_back(mesh);
      }
    }
    return meshes;
  }

  // From most to fewest, about a factor of two apart, with a sample left for each data-parallel
  // rank.
  std::vector<std::optional<int64_t>> MicroBatchCounts(int64_t data) const {
    // Batch norm's statistics span a micro-batch, so its answer would change with their number.
    if (fixed_.micro_batches || !job_.has_train() || job_.train().micro_batches() != 0 ||
        std::ranges::any_of(job_.op(), &proto::Op::has_batch_norm)) {
      return {fixed_.micro_batches};
    }
    constexpr int64_t kMostTried = 256;
    int64_t batch = 0;
    for (const proto::Input& input : job_.input()) {
      if (!input.shape().empty() && input.shape(0) > 0) batch = std::gcd(batch, input.shape(0));
    }
    std::vector<std::optional<int64_t>> counts;
    for (int64_t count = std::clamp<int64_t>(batch / data, 1, kMostTried); count >= 1; --count) {
      if (batch % count == 0 && (counts.empty() || 2 * count <= *counts.back()))
        counts.emplace_back(count);
    }
    return counts;
  }

  // Null where the job refuses the strategy.
  std::optional<Trial> Try(const Strategy& strategy) {
    const auto known = std::ranges::find(
        trials_, ToString(strategy), [](const Trial& trial) { return ToString(trial.strategy); });
    if (known != trials_.end()) return *known;
    const absl::StatusOr<JobFile> file =
        WithStrategy(file_, strategy, HardwareOf(target_.device, file_.job.train().precision()));
    const absl::StatusOr<Forecast> forecast =
        file.ok() ? MakeForecast(*file, ranks_, target_, PlanDetail::kSummary) : file.status();
    first_failure_.Update(forecast.status());
    if (!forecast.ok()) return std::nullopt;
    return trials_.emplace_back(strategy, PeakBytes(forecast->FullestPlan()),
                                forecast->step_seconds);
  }

  // Fewer micro-batches take more memory, and their time falls to one low point and then rises.
  // Returns whether any count fits.
  bool TryCounts(Strategy strategy, const std::vector<std::optional<int64_t>>& counts) {
    std::optional<double> fastest;
    for (const std::optional<int64_t>& count : counts) {
      strategy.micro_batches = count;
      const std::optional<Trial> trial = Try(strategy);
      if (!trial) continue;
      if (IsHopeless(*trial) || (fastest && trial->seconds > *fastest)) break;
      if (trial->peak_bytes <= limit_) fastest = trial->seconds;
    }
    return fastest.has_value();
  }

  // Accumulators and gathered copies can make a frugal strategy the larger one, but not by much.
  bool IsHopeless(const Trial& trial) const { return trial.peak_bytes / 2 > limit_; }

  // Takes up the ways to save memory in the order of what they cost, until one is enough.
  void Explore(const std::optional<Mesh>& mesh) {
    const bool trains = job_.has_train();
    std::vector<std::optional<int>> stages = {fixed_.zero};
    if (!fixed_.zero && trains && !job_.train().has_zero() && (!mesh || mesh->data > 1))
      stages = {0, 1, 2, 3};
    std::vector<std::optional<bool>> recomputes = {fixed_.recompute};
    if (!fixed_.recompute && trains && std::ranges::none_of(job_.op(), &proto::Op::recompute)) {
      recomputes.emplace_back(true);
    }
    const std::vector<std::optional<int64_t>> counts = MicroBatchCounts(mesh ? mesh->data : 1);
    if (limit_ != INT64_MAX) {
      const std::optional<Trial> frugal = Try({mesh, stages.back(), counts[0], recomputes.back()});
      if (frugal && IsHopeless(*frugal)) return;
    }
    for (const std::optional<bool>& recompute : recomputes) {
      bool fits = false;
      // Stage 1 sends no more than stage 0 and updates less, so it is tried even when 0 fits.
      for (size_t index = 0; index < stages.size() && (!fits || index == 1); ++index) {
        fits |= TryCounts({mesh, stages[index], std::nullopt, recompute}, counts);
      }
      if (fits) return;
    }
  }

  const JobFile& file_;
  const proto::Job& job_;
  const Strategy& fixed_;
  const int ranks_;
  const int64_t limit_;
  const Target& target_;
  std::vector<Trial> trials_;
  absl::Status first_failure_;
};

}  // namespace

absl::StatusOr<ChosenStrategy> SearchStrategies(const JobFile& file, const Strategy& fixed,
                                                int ranks, int64_t memory_limit,
                                                const Target& target) {
  return Search(file, fixed, ranks, memory_limit, target).Run();
}

}  // namespace troupe
