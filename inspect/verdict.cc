#include "inspect/verdict.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "inspect/units.h"

namespace troupe::inspect {
namespace {

// A cause is named only if it costs this share of the median step.
constexpr double kNotable = 0.1;
// Some communication and some bubble are the price of a layout, so those must cost more.
constexpr double kNotableTransfers = 0.3;
constexpr double kNotableBubble = 0.25;
// A rank or stage is slow from this multiple of the others' compute time.
constexpr double kSlower = 1.25;

double LowerMedian(std::vector<double> values) {
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

std::string NameRanks(const std::vector<int>& ranks) {
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(ranks, ", "));
}

// Where a rank of a failed run had got to.
std::string LastDeed(const RankTimeline& rank) {
  std::vector<std::string> deeds;
  for (const Span& firing : rank.firings) {
    if (!firing.unfinished) continue;
    deeds.push_back(absl::StrCat("had been in '", rank.ActorOf(firing).name, "' of step ",
                                 firing.step, " for ", FormatTime(firing.duration() / 1000)));
  }
  if (!deeds.empty()) return absl::StrJoin(deeds, ", and ");
  if (rank.firings.empty()) return "had fired no actor";
  return absl::StrCat("last fired '", rank.ActorOf(rank.firings.back()).name, "' in step ",
                      rank.firings.back().step);
}

Finding DescribeFailure(const Timeline& timeline) {
  Finding finding{.kind = "failure", .text = "The run stalled or lost a rank."};
  for (const RankTimeline& rank : timeline) {
    if (!rank.failure.empty()) finding.text = absl::StrCat("The run failed: ", rank.failure, ".");
  }
  for (const RankTimeline& rank : timeline) {
    absl::StrAppend(&finding.text, " Rank ", rank.rank, " ", LastDeed(rank), ".");
    const auto is_stuck = [&](const Span& firing) {
      return firing.unfinished && !rank.ActorOf(firing).communicates();
    };
    if (std::ranges::any_of(rank.firings, is_stuck)) finding.ranks.push_back(rank.rank);
  }
  if (!finding.ranks.empty()) {
    finding.advice = absl::StrCat("Start with ", NameRanks(finding.ranks),
                                  ": a rank that is in a collective may only be waiting.");
  } else if (std::ssize(timeline) < timeline[0].ranks) {
    finding.advice = absl::StrCat("These are ", timeline.size(), " of ", timeline[0].ranks,
                                  " ranks. A rank that was killed or frozen leaves no file.");
  } else {
    finding.advice = "The end of the timeline shows what each rank did last.";
  }
  if (timeline[0].queued) {
    finding.advice +=
        " These times are when the host queued work, up to two steps ahead of the GPU.";
  }
  return finding;
}

class Judgement {
 public:
  explicit Judgement(const Report& report) : report_(report) {
    for (const RankReport& rank : report.ranks) {
      stages_[rank.stage].push_back(&rank);
      step_ms_ = std::max(step_ms_, rank.median.step_ms);
    }
  }

  std::vector<Finding> Run() && {
    if (step_ms_ <= 0) return {};
    for (const auto& [stage, ranks] : stages_) FindSlowRanks(ranks);
    FindSlowLoader();
    if (stages_.size() > 1) {
      FindUnbalancedStages();
      FindFewMicroBatches();
    }
    FindExposedTransfers();
    std::ranges::stable_sort(findings_, std::greater(), &Finding::cost_ms);
    return std::move(findings_);
  }

 private:
  using Ranks = std::vector<const RankReport*>;

  std::string ShareOfStep(double milliseconds) const {
    return absl::StrCat(FormatTime(milliseconds), " (", FormatShare(milliseconds, step_ms_), ")");
  }

  static double UsualCompute(const Ranks& ranks) {
    std::vector<double> times;
    times.reserve(ranks.size());
    for (const RankReport* rank : ranks) times.push_back(rank->median.compute_ms);
    return LowerMedian(std::move(times));
  }

  // Ranks of one stage do the same work, unless their shards are uneven.
  void FindSlowRanks(const Ranks& ranks) {
    const double usual = UsualCompute(ranks);
    Finding finding{.kind = "slow_rank"};
    for (const RankReport* rank : ranks) {
      const double excess = rank->median.compute_ms - usual;
      if (rank->median.compute_ms < kSlower * usual || excess < kNotable * step_ms_) continue;
      finding.ranks.push_back(rank->rank);
      finding.cost_ms = std::max(finding.cost_ms, excess);
    }
    if (finding.ranks.empty()) return;
    const auto [fastest, slowest] = std::ranges::minmax(
        ranks, {}, [](const RankReport* rank) { return rank->median.compute_ms; });
    finding.text =
        absl::StrCat("Slow ", NameRanks(finding.ranks), ": rank ", slowest->rank, " computes for ",
                     FormatTime(slowest->median.compute_ms), " a step where its peers take ",
                     FormatTime(usual), ", and they wait for it.");
    finding.advice =
        slowest->flops > (1 + kNotable) * fastest->flops
            ? "It has more work than they have: choose sizes that the ranks divide evenly."
            : "It has no more work than they have: look for another process on its cores or GPU, "
              "for throttling, and at how mpirun binds it.";
    findings_.push_back(std::move(finding));
  }

  void FindSlowLoader() {
    const RankReport& starved = *std::ranges::max_element(
        report_.ranks, {}, [](const RankReport& rank) { return rank.median.data_ms; });
    if (starved.median.data_ms < kNotable * step_ms_) return;
    const auto loads = [](const ActorReport& actor) {
      return actor.stream != kStreamNames[kCompute] &&
             actor.stream != kStreamNames[kCommunication] &&
             actor.stream != kStreamNames[kBackground];
    };
    const auto loader = std::ranges::find_if(report_.actors, loads);
    if (loader == report_.actors.end()) return;
    findings_.push_back(
        {"slow_loader",
         {loader->rank},
         starved.median.data_ms,
         absl::StrCat("Slow loader: rank ", starved.rank, " waits ",
                      ShareOfStep(starved.median.data_ms), " of each step for data. '",
                      loader->name, "' on rank ", loader->rank, " takes ",
                      FormatTime(loader->busy_ms), " a step."),
         "Put the data on a local disk, store it decoded and at its final size, or leave the "
         "loader a core with a lower --threads. A script's DataLoader may need more workers."});
  }

  void FindUnbalancedStages() {
    std::map<int, double> times;
    double mean = 0;
    for (const auto& [stage, ranks] : stages_) {
      times[stage] = UsualCompute(ranks);
      mean += times[stage] / static_cast<double>(stages_.size());
    }
    const auto [light, heavy] =
        std::ranges::minmax_element(times, {}, [](const auto& entry) { return entry.second; });
    const double excess = heavy->second - mean;
    if (heavy->second < kSlower * light->second || excess < kNotable * step_ms_) return;
    std::vector<int> ranks;
    for (const RankReport* rank : stages_[heavy->first]) ranks.push_back(rank->rank);
    const bool has_more_work =
        stages_[heavy->first][0]->flops > (1 + kNotable) * stages_[light->first][0]->flops;
    findings_.push_back(
        {"unbalanced_stages", ranks, excess,
         absl::StrCat("Unbalanced stages: stage ", heavy->first, " (", NameRanks(ranks),
                      ") computes for ", FormatTime(heavy->second), " a step, and stage ",
                      light->first, " for ", FormatTime(light->second), "."),
         absl::StrCat("Place about ", FormatShare(excess, heavy->second), " of stage ",
                      heavy->first, "'s work on other stages.",
                      has_more_work ? ""
                                    : " It has no more FLOPs than they have, so its device may be "
                                      "slow; --trace_ops shows whether all its ops are.")});
  }

  // Even with equal stages, each idles while the pipeline fills and drains.
  void FindFewMicroBatches() {
    const auto stages = static_cast<int64_t>(stages_.size());
    // Chunks and waiting weight gradients shorten that time, by as much as the plan has worked out.
    const bool is_plain = report_.schedule.empty() || report_.schedule == "1f1b";
    const double idle_share = is_plain ? static_cast<double>(stages - 1) /
                                             static_cast<double>(report_.micro_batches + stages - 1)
                                       : report_.planned_bubble;
    double measured = 0;
    for (const RankReport& rank : report_.ranks) {
      measured += rank.median.bubble_ms / static_cast<double>(report_.ranks.size());
    }
    const double cost = std::min(measured, idle_share * step_ms_);
    if (idle_share < kNotableBubble || cost < kNotable * step_ms_) return;
    findings_.push_back(
        {"few_micro_batches",
         {},
         cost,
         absl::StrCat("Too few micro-batches: with ", report_.micro_batches, " on ", stages,
                      " stages, filling and draining the pipeline idles each stage for ",
                      FormatShare(idle_share, 1), " of a step. The measured bubble is ",
                      ShareOfStep(measured), "."),
         absl::StrCat(
             "Raise micro_batches to ", 4 * stages, ", which leaves ", is_plain ? "" : "at most ",
             FormatShare(static_cast<double>(stages - 1), static_cast<double>(5 * stages - 1)),
             ", or use fewer stages.",
             report_.schedule == "zero_bubble"
                 ? ""
                 : " --schedule=zero_bubble fills idle time with weight gradients.")});
  }

  // Judged on the rank that suffers least: the others may only be waiting for it.
  void FindExposedTransfers() {
    double exposed = step_ms_;
    for (const RankReport& rank : report_.ranks) {
      exposed = std::min(exposed, rank.median.communication_ms - rank.median.late_peer_ms);
    }
    if (exposed < kNotableTransfers * step_ms_ || report_.collectives.empty()) return;
    const CollectiveReport& worst =
        *std::ranges::max_element(report_.collectives, {}, &CollectiveReport::transfer_ms);
    const bool repeats = !report_.gradients.empty() && report_.gradients[0].synchronizations > 1;
    findings_.push_back(
        {"communication",
         {},
         exposed,
         absl::StrCat("Exposed communication: transfers that no compute hides take ",
                      ShareOfStep(exposed), " of each step. The longest is the ", worst.kind, " (",
                      worst.cause, ")."),
         absl::StrCat(worst.kind == "all_to_all" ? "A split of the sequence or the batch changes "
                                                   "in every layer: keep those ranks on one host. "
                                                 : "",
                      repeats ? "Gradients are reduced more than once a step: use fewer "
                                "micro-batches, or a lower ZeRO stage. "
                              : "",
                      "Give each rank a larger batch, compare layouts with 'troupe plan', and see "
                      "that every rank has a core of its own.")});
  }

  const Report& report_;
  std::map<int, Ranks> stages_;
  double step_ms_ = 0;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> Judge(const Timeline& timeline, const Report& report) {
  // Without its peers, a rank cannot tell a slow transfer from a late one.
  const bool can_tell = std::ssize(timeline) == timeline[0].ranks && !timeline[0].queued;
  std::vector<Finding> findings = can_tell ? Judgement(report).Run() : std::vector<Finding>();
  if (timeline[0].failed) findings.insert(findings.begin(), DescribeFailure(timeline));
  return findings;
}

}  // namespace troupe::inspect
