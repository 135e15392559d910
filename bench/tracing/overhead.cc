// Measures what recording adds to a job's step. No flag turns the ring off, so this binds one plan
// several times, with and without recorders, and takes single steps of each in turn.
//
//   .dev/bazel-bin/bench/tracing/tracing examples/gpt.txtpb --data_dir=DIR

#include <gflags/gflags.h>

#include <algorithm>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "job/compile.h"
#include "job/lower/lower.h"
#include "job/search/strategy.h"
#include "runtime/data/dataset.h"
#include "runtime/execute/executor.h"
#include "runtime/observe/clock.h"
#include "runtime/observe/trace.h"
#include "runtime/session/session.h"

DEFINE_string(data_dir, ".", "where the job's data is");
DEFINE_uint32(ranks, 1, "data-parallel ranks, each with one thread");
DEFINE_uint32(rounds, 400, "steps of each variant");

namespace troupe {
namespace {

struct Variant {
  const char* name = "";
  bool records = false;
  bool traces = false;
  bool times_ops = false;
  double limit = 0;  // In percent, or none.

  std::unique_ptr<Trace> trace;
  std::unique_ptr<Executor> executor;
  std::vector<double> steps;  // Nanoseconds.
  double writing = 0;
};

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

absl::Status Time(std::vector<Variant>& variants, const Feed& feed) {
  std::vector<size_t> order(variants.size());
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 random;  // The same on all ranks.
  for (uint32_t round = 0; round < FLAGS_rounds; ++round) {
    std::ranges::shuffle(order, random);
    for (const size_t index : order) {
      Variant& variant = variants[index];
      const int64_t start = SteadyNanoseconds();
      TROUPE_RETURN_IF_ERROR(variant.executor->Run({{round}, 1, feed, variant.trace.get()},
                                                   [](int64_t /*step*/, const Metrics&) {}));
      variant.steps.push_back(static_cast<double>(SteadyNanoseconds() - start));
    }
  }
  for (Variant& variant : variants) {
    if (!variant.traces) continue;
    const int64_t start = SteadyNanoseconds();
    TROUPE_ASSIGN_OR_RETURN(const std::string notice, variant.trace->Finish(absl::OkStatus()));
    if (!notice.empty()) return Refusal("use fewer --rounds: ", notice);
    variant.writing = static_cast<double>(SteadyNanoseconds() - start) / FLAGS_rounds;
  }
  return absl::OkStatus();
}

// The ring costs far less than steps vary, so this also times it with no work between the spans.
double RingAlone(const proto::Plan& plan, Trace& ring) {
  constexpr int kSteps = 10'000;
  const int64_t start = SteadyNanoseconds();
  for (int step = 0; step < kSteps; ++step) {
    for (const int actor : plan.order()) {
      const Trace::Scope firing(&ring, {actor, step});
      if (plan.actor(actor).stream() != proto::Actor::COMMUNICATION) continue;
      const Trace::Scope collective(&ring, {actor, step}, 0);
    }
  }
  return static_cast<double>(SteadyNanoseconds() - start) / kSteps;
}

absl::Status Print(const std::vector<Variant>& variants, double ring_alone) {
  const std::vector<double>& plain = variants[0].steps;
  std::cout << absl::StrFormat("a step with no recorder: %.2f ms\n", Median(plain) / 1e6);
  bool met = true;
  for (const Variant& variant : std::span(variants).subspan(1)) {
    std::vector<double> ratios(plain.size());
    std::ranges::transform(variant.steps, plain, ratios.begin(), std::divides());
    const double slower = 100 * (Median(ratios) - 1);
    const double writing = 100 * variant.writing / Median(plain);
    std::cout << absl::StrFormat("%-26s%+.2f%%", variant.name, slower);
    if (variant.traces) std::cout << absl::StrFormat(", and %.2f%% to write the file", writing);
    if (variant.limit > 0) {
      const bool within = slower + writing < variant.limit;
      std::cout << absl::StrFormat(" (%s %g%%)", within ? "within" : "MISSES", variant.limit);
      met &= within;
    }
    std::cout << '\n';
  }
  std::cout << absl::StrFormat("the ring by itself: %.0f ns a step, %.4f%%\n", ring_alone,
                               100 * ring_alone / Median(plain));
  return met ? absl::OkStatus() : absl::OutOfRangeError("a target is missed");
}

absl::Status Measure(const JobFile& file, Transport& host) {
  proto::RunOptions options;
  options.set_threads(1);
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<Rank> rank, Rank::Open(host, nullptr, options));
  TROUPE_ASSIGN_OR_RETURN(const Graph graph, CompileStep(file, host.size()));
  TROUPE_ASSIGN_OR_RETURN(const proto::Plan plan, Lower(graph, file.job, {host.rank()}));
  TROUPE_ASSIGN_OR_RETURN(const auto dataset, Dataset::Open(file.job, FLAGS_data_dir));
  // The session only holds the variables. Each variant has an executor of its own, so that all run
  // on the same memory.
  Session session({rank.get()});
  TROUPE_ASSIGN_OR_RETURN(const PlanId id, session.AddPlan(plan));
  TROUPE_RETURN_IF_ERROR(session.InitializeVariables(id, {}));
  TROUPE_ASSIGN_OR_RETURN(const Buffer scratch,
                          rank->device->Allocate(Executor::ScratchBytes(plan)));
  const auto feed = [&](int input, int64_t step, Region& region, void* out) {
    return dataset->ReadTraining(input, step, region, out);
  };

  std::vector<Variant> variants(5);
  variants[1] = {.name = "no recorder again (noise)"};
  variants[2] = {.name = "the ring", .records = true, .limit = 0.5};
  variants[3] = {.name = "--trace", .records = true, .traces = true, .limit = 2};
  variants[4] = {.name = "--trace --trace_ops", .records = true, .traces = true, .times_ops = true};
  for (Variant& variant : variants) {
    options.set_trace(variant.traces ? "/dev/null" : "");
    options.set_trace_ops(variant.times_ops);
    if (variant.records) {
      TROUPE_ASSIGN_OR_RETURN(variant.trace, Trace::Open(plan, options, *rank, 0));
    }
    TROUPE_ASSIGN_OR_RETURN(variant.executor,
                            Executor::Create({rank.get(), session.state(id), scratch.get()}));
  }
  TROUPE_RETURN_IF_ERROR(Time(variants, feed));
  return host.rank() == 0 ? Print(variants, RingAlone(plan, *variants[2].trace)) : absl::OkStatus();
}

absl::Status Main(std::span<char*> arguments) {
  if (arguments.size() != 2 || FLAGS_ranks == 0 || FLAGS_rounds == 0) {
    return Refusal("usage: tracing JOB [--data_dir=DIR] [--ranks=N] [--rounds=N]");
  }
  const auto ranks = static_cast<int>(FLAGS_ranks);
  TROUPE_ASSIGN_OR_RETURN(JobFile written, ReadJob(arguments[1]));
  TROUPE_ASSIGN_OR_RETURN(const Mesh mesh, ParseMesh("data=-1", ranks));
  TROUPE_ASSIGN_OR_RETURN(const JobFile file, WithStrategy(std::move(written), {.mesh = mesh},
                                                           HardwareOf(DeviceKind::kCpu)));
  return RunOnThreads(ranks, [&](Transport& host) { return Measure(file, host); });
}

}  // namespace
}  // namespace troupe

int main(int argc, char** argv) {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const absl::Status status = troupe::Main({argv, static_cast<size_t>(argc)});
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
