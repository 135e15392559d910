#include "runtime/calibrate/fit.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "job/kinds/products.h"
#include "job/kinds/training.h"
#include "job/report/hardware.h"

namespace troupe {
namespace {

constexpr double kMicrosecond = 1e-6;
constexpr double kShortest = 1e-9;  // A clock may not see the shortest kernels at all.

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.empty() ? 0 : values[values.size() / 2];
}

// What the selected kernels of the largest probes get done in a second.
template <typename Amount>
double RateOf(std::span<const ProbeTimes> probes, Amount amount) {
  constexpr size_t kLargest = 5;
  double total = 1;
  double seconds = kShortest;
  for (const ProbeTimes& probe : probes.last(std::min(kLargest, probes.size()))) {
    for (const Timing& kernel : probe.kernels) {
      total += amount(kernel);
      if (amount(kernel) > 0) seconds += kernel.seconds;
    }
  }
  return total / seconds;
}

}  // namespace

ProbeTimes TimesOf(const inspect::Timeline& trace) {
  std::map<std::pair<int, int>, std::map<int64_t, double>> kernels;  // By actor and op, then step.
  std::map<int64_t, std::map<int64_t, double>> all_reduces;          // By bytes, then step.
  const inspect::RankTimeline& first = trace[0];
  std::map<int64_t, double> in_ops;  // Of the first rank, by step.
  for (const inspect::RankTimeline& rank : trace) {
    for (const inspect::Span& span : rank.ops) {
      const inspect::Op& op = rank.OpOf(span);
      const double seconds = std::max(span.duration() * kMicrosecond, kShortest);
      if (&rank == &first) in_ops[span.step] += seconds;
      if (op.kind == "all_reduce") {
        double& least = all_reduces[op.bytes].try_emplace(span.step, seconds).first->second;
        least = std::min(least, seconds);
      } else if (!op.is_collective() && &rank == &first) {
        kernels[{span.actor, span.op}][span.step] = seconds;
      }
    }
  }
  const auto median_of_steps = [](const std::map<int64_t, double>& steps) {
    std::vector<double> values;
    values.reserve(steps.size());
    for (const auto& [step, seconds] : steps) values.push_back(seconds);
    return Median(std::move(values));
  };
  ProbeTimes times;
  for (const auto& [place, steps] : kernels) {
    const inspect::Op& op = first.actors[place.first].ops[place.second];
    times.kernels.push_back(
        {op.kind, op.flops, static_cast<double>(op.bytes), median_of_steps(steps)});
  }
  for (const auto& [bytes, steps] : all_reduces) times.all_reduces[bytes] = median_of_steps(steps);
  std::map<int64_t, double> starts;
  for (const inspect::Span& firing : first.firings)
    starts.emplace(firing.step, firing.start * kMicrosecond);
  std::vector<double> lengths;
  std::vector<double> gaps;
  for (const auto& [step, start] : starts) {
    if (!starts.contains(step + 1)) continue;
    lengths.push_back(starts.at(step + 1) - start);
    gaps.push_back(std::max(lengths.back() - in_ops[step], 0.0));
  }
  times.step_seconds = Median(std::move(lengths));
  times.firing_seconds = Median(std::move(gaps)) / static_cast<double>(first.actors.size());
  return times;
}

void FitMemory(std::span<const ProbeTimes> probes, proto::Hardware& hardware) {
  // Of the large kernels, the update comes nearest to doing nothing but read and write.
  hardware.set_memory_bytes_per_second(RateOf(probes, [](const Timing& kernel) {
    return kernel.kind == ops::kAdamWUpdate.name() ? kernel.bytes : 0;
  }));
  std::vector<double> firings;
  double shortest = 1;
  for (const ProbeTimes& probe : probes) {
    firings.push_back(probe.firing_seconds);
    for (const Timing& kernel : probe.kernels) shortest = std::min(shortest, kernel.seconds);
  }
  hardware.set_kernel_seconds(shortest);
  hardware.set_actor_seconds(Median(std::move(firings)));
}

void FitArithmetic(std::span<const ProbeTimes> probes, proto::Train::Precision precision,
                   proto::Hardware& hardware) {
  proto::Hardware::Arithmetic& arithmetic = *hardware.add_arithmetic();
  arithmetic.set_precision(precision);
  arithmetic.set_flops(RateOf(probes, [](const Timing& kernel) {
    return kernel.kind == ops::kMatmul.name() ? kernel.flops : 0;
  }));
  const Hardware uncorrected = HardwareOf(hardware, precision);
  struct Sums {
    double modelled = 0;
    double measured = 0;
    double count = 0;
  };
  // By kind, and by the power of 4 that the modelled time is nearest to.
  std::map<std::pair<std::string, int64_t>, Sums> groups;
  std::map<std::string, double> most_bytes;
  for (const ProbeTimes& probe : probes) {
    for (const Timing& kernel : probe.kernels) {
      const std::string key = CorrectionKey(kernel.kind, kernel.flops, kernel.bytes);
      most_bytes[key] = std::max(most_bytes[key], kernel.bytes);
      const double modelled = uncorrected.KernelSeconds(kernel.kind, kernel.flops, kernel.bytes);
      Sums& sums = groups[{key, std::llround(std::log2(modelled) / 2)}];
      sums = {sums.modelled + modelled, sums.measured + kernel.seconds, sums.count + 1};
    }
  }
  for (const auto& [group, sums] : groups) {
    // A kind that the probes use only on a few numbers says nothing about its rate.
    constexpr double kFewBytes = 1 << 14;
    if (most_bytes[group.first] < kFewBytes) continue;
    proto::Hardware::Correction& correction = *arithmetic.add_correction();
    correction.set_kind(group.first);
    correction.set_seconds(static_cast<float>(sums.modelled / sums.count));
    correction.set_factor(std::ceil(1000 * sums.measured / sums.modelled) / 1000);
  }
}

Link FitLink(const ProbeTimes& probe, int64_t members) {
  const double latency = probe.all_reduces.begin()->second;
  // Each size counts alike, however long it takes.
  std::vector<double> rates;
  for (const auto& [bytes, seconds] : probe.all_reduces) {
    const double sent =
        2 * static_cast<double>(bytes * (members - 1)) / static_cast<double>(members);
    if (seconds > 2 * latency) rates.push_back(sent / (seconds - latency));
  }
  const auto [largest, its_seconds] = *probe.all_reduces.rbegin();
  return {latency,
          rates.empty() ? static_cast<double>(largest) / its_seconds : Median(std::move(rates))};
}

}  // namespace troupe
