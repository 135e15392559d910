#include "inspect/analyze.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "inspect/steps.h"
#include "inspect/verdict.h"

namespace troupe::inspect {
namespace {

constexpr std::array kParts = {&StepParts::step_ms,          &StepParts::compute_ms,
                               &StepParts::communication_ms, &StepParts::data_ms,
                               &StepParts::bubble_ms,        &StepParts::late_peer_ms};

double PerSecond(double amount, double milliseconds) {
  return milliseconds > 0 ? amount / milliseconds * 1000 : 0;
}

class Analysis {
 public:
  explicit Analysis(const Timeline& timeline)
      : timeline_(timeline), causes_(timeline), steps_(MeasuredSteps(timeline)) {
    for (const Step& step : steps_) numbers_.insert(step.number);
  }

  Report Run() && {
    for (const RankTimeline& rank : timeline_) {
      report_.stages = std::max(report_.stages, rank.stage + 1);
      report_.clock_error_ms = std::max(report_.clock_error_ms, rank.clock_error / 1000);
    }
    report_.micro_batches = timeline_[0].micro_batches;
    report_.schedule = timeline_[0].schedule;
    report_.chunks = timeline_[0].chunks;
    report_.planned_bubble = timeline_[0].planned_bubble;
    if (!steps_.empty()) Measure();
    report_.findings = Judge(timeline_, report_);
    return std::move(report_);
  }

 private:
  void Measure() {
    report_.first_step = steps_.front().number;
    report_.last_step = steps_.back().number;
    report_.steps = std::ssize(steps_);
    FindCriticalPath();
    for (int rank = 0; rank < timeline_.size(); ++rank) {
      AddRank(rank);
      AddActors(rank);
      AddOps(rank);
      AddCollectives(rank);
      report_.step_ms = std::max(report_.step_ms, report_.ranks.back().mean.step_ms);
    }
    const double whole = (steps_.back().ranks[0].end - steps_.front().ranks[0].start) / 1000;
    report_.between_steps_ms = std::max(0.0, whole - report_.ranks[0].mean.step_ms * count());
    for (auto& [name, gradient] : gradients_) report_.gradients.push_back(std::move(gradient));

    const auto sort = [](auto& list, auto cost) {
      std::ranges::stable_sort(list, std::greater(), cost);
    };
    sort(report_.actors, &ActorReport::busy_ms);
    sort(report_.ops, &OpReport::busy_ms);
    sort(report_.collectives, &CollectiveReport::bytes);
    sort(report_.gradients, &GradientReport::synchronizations);
  }

  double count() const { return static_cast<double>(steps_.size()); }
  double MillisecondsAStep(double microseconds) const { return microseconds / 1000 / count(); }
  bool Measures(const Span& span) const { return numbers_.contains(span.step); }

  // A step's path leads back from the rank that ends it last, to when the last one began it.
  std::vector<Leg> PathOf(const Step& step) const {
    const auto last = std::ranges::max_element(step.ranks, {}, &RankStep::end);
    const double start = std::ranges::max_element(step.ranks, {}, &RankStep::start)->start;
    std::vector<Leg> legs;
    causes_.Follow(static_cast<int>(last - step.ranks.begin()), last->computes.back(), start,
                   last->end, [&](const Leg& leg) {
                     const bool continues = !legs.empty() && legs.back().rank == leg.rank &&
                                            legs.back().firing == leg.firing;
                     (continues ? legs.back() : legs.emplace_back(leg)).start = leg.start;
                   });
    std::ranges::reverse(legs);
    return legs;
  }

  void FindCriticalPath() {
    std::vector<std::pair<double, const Step*>> lengths;
    for (const Step& step : steps_) {
      double length = 0;
      for (const Leg& leg : PathOf(step)) {
        report_.critical_legs.push_back(leg);
        critical_[{leg.rank, timeline_[leg.rank].firings[leg.firing].actor}] += leg.end - leg.start;
        length += leg.end - leg.start;
      }
      lengths.emplace_back(length, &step);
    }
    std::ranges::sort(lengths);
    const Step& typical = *lengths[lengths.size() / 2].second;
    report_.critical_step = typical.number;
    const std::vector<Leg> legs = PathOf(typical);
    for (const Leg& leg : legs) {
      const RankTimeline& rank = timeline_[leg.rank];
      const Span& firing = rank.firings[leg.firing];
      const Actor& actor = rank.ActorOf(firing);
      report_.critical_path.push_back(
          {rank.rank, actor.name, std::string(kStreamNames[actor.stream]), firing.micro_batch,
           (leg.start - legs[0].start) / 1000, (leg.end - leg.start) / 1000});
    }
  }

  void AddRank(int rank) {
    const RankTimeline& mine = timeline_[rank];
    RankReport& report = report_.ranks.emplace_back(mine.rank, mine.stage, mine.device);
    for (const Actor& actor : mine.actors) {
      for (const Op& op : actor.ops) {
        if (!op.in_loop) report.flops += op.flops * static_cast<double>(mine.FiringsInAStep(actor));
      }
    }
    std::vector<StepParts> splits;
    splits.reserve(steps_.size());
    for (const Step& step : steps_) {
      splits.push_back(SplitStep(timeline_, causes_, rank, step.ranks[rank]));
    }
    for (const auto part : kParts) {
      for (const StepParts& split : splits) report.mean.*part += split.*part / count();
      std::ranges::sort(splits, {}, part);
      report.median.*part = splits[(splits.size() - 1) / 2].*part;
    }
  }

  void AddActors(int rank) {
    const RankTimeline& mine = timeline_[rank];
    const Links& links = causes_.links(rank);
    std::vector<ActorReport> reports(mine.actors.size());
    std::map<std::pair<int, int>, RegisterWait> waits;  // By actor and register.
    std::array<std::optional<double>, kStreamNames.size()> idle_since;
    for (int index = 0; index < mine.firings.size(); ++index) {
      const Span& firing = mine.firings[index];
      const std::optional<double> turn =
          std::exchange(idle_since[mine.ActorOf(firing).stream], firing.end);
      if (!Measures(firing)) continue;
      ActorReport& report = reports[firing.actor];
      report.busy_ms += MillisecondsAStep(firing.duration());
      const std::optional<double> ready = links.ReadyTime(index);
      if (!ready || !turn || *ready <= *turn) continue;
      const double waited = MillisecondsAStep(*ready - *turn);
      const Message& message = links.Of(index).last_message;
      const Register& awaited = mine.registers[message.register_index];
      (message.releases ? report.blocked_ms : report.starved_ms) += waited;
      waits
          .try_emplace({firing.actor, message.register_index}, awaited.name, awaited.slots,
                       message.releases)
          .first->second.wait_ms += waited;
    }
    for (const auto& [key, wait] : waits) reports[key.first].waits.push_back(wait);
    for (int index = 0; index < reports.size(); ++index) {
      ActorReport& report = reports[index];
      Describe(mine, mine.actors[index], report);
      report.critical_ms = MillisecondsAStep(critical_[{rank, index}]);
      std::ranges::stable_sort(report.waits, std::greater(), &RegisterWait::wait_ms);
      report_.actors.push_back(std::move(report));
    }
  }

  static void Describe(const RankTimeline& rank, const Actor& actor, ActorReport& report) {
    report.rank = rank.rank;
    report.name = actor.name;
    report.stream = kStreamNames[actor.stream];
    report.role = actor.role;
    report.firings = static_cast<double>(rank.FiringsInAStep(actor));
    const bool loops = std::ranges::any_of(actor.ops, &Op::in_loop);
    for (const Op& op : actor.ops) {
      if (report.ops.empty() || report.ops.back() != op.name) report.ops.push_back(op.name);
      if (loops || actor.communicates()) continue;
      report.flops_per_second += PerSecond(op.flops * report.firings, report.busy_ms);
      report.bytes_per_second +=
          PerSecond(static_cast<double>(op.bytes) * report.firings, report.busy_ms);
    }
  }

  void AddOps(int rank) {
    const RankTimeline& mine = timeline_[rank];
    std::map<std::pair<int, int>, std::pair<double, double>> totals;  // Calls, and their time.
    const auto add = [&](const Span& span, int op) {
      if (!Measures(span) || mine.ActorOf(span).ops[op].is_collective()) return;
      auto& [calls, time] = totals[{span.actor, op}];
      calls += 1;
      time += span.duration();
    };
    for (const Span& span : mine.ops) add(span, span.op);
    // With --one_op_per_actor, a firing's time is its op's.
    const auto is_one_op = [](const Actor& actor) {
      return actor.stream != kCompute || actor.ops.size() <= 1;
    };
    if (totals.empty() && std::ranges::all_of(mine.actors, is_one_op)) {
      for (const Span& firing : mine.firings) {
        if (mine.ActorOf(firing).ops.size() == 1) add(firing, 0);
      }
    }
    for (const auto& [key, total] : totals) {
      const Actor& actor = mine.actors[key.first];
      const Op& op = actor.ops[key.second];
      const double calls = total.first / count();
      const double busy_ms = MillisecondsAStep(total.second);
      report_.ops.push_back({mine.rank, op.name, op.kind, actor.name, calls, busy_ms,
                             PerSecond(op.flops * calls, busy_ms),
                             PerSecond(static_cast<double>(op.bytes) * calls, busy_ms)});
    }
  }

  void AddCollectives(int rank) {
    const RankTimeline& mine = timeline_[rank];
    std::map<std::pair<std::string_view, std::string_view>, CollectiveReport> totals;
    std::map<std::string_view, std::multiset<std::string_view>> reductions;
    for (int index = 0; index < mine.ops.size(); ++index) {
      const Span& span = mine.ops[index];
      const Op& op = mine.OpOf(span);
      if (!Measures(span) || !op.is_collective()) continue;
      CollectiveReport& total =
          totals.try_emplace({op.kind, op.cause}, mine.rank, op.kind, op.cause).first->second;
      const double transfer_start = causes_.TransferStart(rank, index);
      total.calls += 1;
      total.bytes += static_cast<double>(op.bytes);
      total.waiting_ms += MillisecondsAStep(transfer_start - span.start);
      total.transfer_ms += MillisecondsAStep(span.end - transfer_start);
      for (const std::string& name : op.gradients) reductions[name].insert(op.kind);
    }
    for (auto& [key, total] : totals) {
      total.calls /= count();
      total.bytes /= count();
      report_.collectives.push_back(std::move(total));
    }
    for (const auto& [name, kinds] : reductions) {
      const double times = static_cast<double>(kinds.size()) / count();
      if (times <= gradients_[name].synchronizations) continue;
      const std::set<std::string> distinct(kinds.begin(), kinds.end());
      gradients_[name] = {std::string(name), times, {distinct.begin(), distinct.end()}};
    }
  }

  const Timeline& timeline_;
  const Causes causes_;
  const std::vector<Step> steps_;
  std::set<int64_t> numbers_;
  std::map<std::pair<int, int>, double> critical_;  // By rank and actor.
  std::map<std::string_view, GradientReport> gradients_;
  Report report_;
};

}  // namespace

Report Analyze(const Timeline& timeline) { return Analysis(timeline).Run(); }

}  // namespace troupe::inspect
