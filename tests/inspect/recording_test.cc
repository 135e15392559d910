#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <thread>

#include "base/host_stream.h"
#include "inspect/analyze.h"
#include "runtime/observe/clock.h"
#include "runtime/observe/span_log.h"
#include "runtime/observe/trace.h"
#include "tests/actor/allocation_counter.h"
#include "tests/inspect/traced_run.h"
#include "tests/support/models.h"

namespace troupe::inspect {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::set<int64_t> StepsIn(const RankTimeline& rank) {
  std::set<int64_t> steps;
  for (const Span& firing : rank.firings) steps.insert(firing.step);
  return steps;
}

TEST(Recording, KeepsTheStepsThatWereAskedFor) {
  const TestJob job = Trained(Gpt());
  proto::RunOptions options = ForSteps(5);
  for (const auto& [window, steps] : {std::pair<const char*, std::set<int64_t>>("2:3", {2, 3}),
                                      {":2", {1, 2}},
                                      {"4:", {4, 5}},
                                      {"3", {3}},
                                      {"9:10", {}}}) {
    options.set_trace_steps(window);
    const Timeline timeline = TracedRun({}, job, 2, "data=2", options).value();
    EXPECT_EQ(StepsIn(timeline[1]), steps) << window;
    EXPECT_EQ(Analyze(timeline).last_step, steps.empty() ? 0 : *steps.rbegin());
  }
  for (const char* window : {"0:2", "3:2", "a:b", "1:2:3"}) {
    options.set_trace_steps(window);
    EXPECT_THAT(TracedRun({}, job, 2, "data=2", options).status().message(),
                HasSubstr("--trace_steps takes A:B"));
  }
}

TEST(Recording, NumbersStepsOnFromACheckpoint) {
  const ScratchFolder folder;
  proto::RunOptions options = ForSteps(2);
  options.set_checkpoint_dir(folder / "checkpoints");
  ASSERT_TRUE(TracedRun(folder, Trained(Gpt()), 1, "", options).ok());
  options.set_steps(4);
  EXPECT_THAT(StepsIn(TracedRun(folder, Trained(Gpt()), 1, "", options).value()[0]),
              ElementsAre(3, 4));
}

TEST(Recording, DrawsArrowsBetweenRanks) {
  const ScratchFolder folder;
  const Process process{.before_firing = [](int rank, const proto::Actor& /*actor*/) {
    if (rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }};
  const Timeline timeline = TracedRun(folder, Trained(Gpt(), "micro_batches: 2"), 4,
                                      "data=2,pipeline=2", ForSteps(2), process)
                                .value();
  const auto events = nlohmann::json::parse(ReadText(folder / "trace.json"))["traceEvents"];
  const auto is_in_a_collective = [&](const nlohmann::json& end) {
    return std::ranges::any_of(events, [&](const nlohmann::json& span) {
      return span.value("cat", "") == "collective" && span["pid"] == end["pid"] &&
             span["tid"] == end["tid"] && span["ts"] <= end["ts"] &&
             end["ts"] <= span["ts"].get<double>() + span["dur"].get<double>() + 0.002;
    });
  };
  std::map<std::string, std::multiset<std::pair<int, int>>> arrows;
  for (size_t index = 0; index < events.size(); ++index) {
    const nlohmann::json& from = events[index];
    if (from["ph"] != "s" || from["cat"] != "between ranks") continue;
    const nlohmann::json& to = events[index + 1];
    EXPECT_TRUE(from["id"] == to["id"] && from["ts"] <= to["ts"]) << from << to;
    EXPECT_TRUE(is_in_a_collective(from) && is_in_a_collective(to)) << from << to;
    arrows[from["name"]].emplace(from["pid"], to["pid"]);
  }
  // Each micro-batch of each step goes forward to the next stage, and its gradient back.
  for (const auto& [from, to] : {std::pair(0, 2), {2, 0}, {1, 3}, {3, 1}}) {
    EXPECT_GE(arrows["send"].count({from, to}), 4) << from << " to " << to;
  }
  EXPECT_GT(arrows["last arrival"].count({1, 0}), 0);
}

// The links are worked out from the plan, so real times must never contradict them.
TEST(Recording, AgreesWithTheProtocolInEveryLayout) {
  for (const auto& [layout, train, synchronizations] :
       {std::tuple("data=2,tensor=2", "", 1),
        {"data=2,pipeline=2", "micro_batches: 4", 1},
        {"data=4", "zero: 3 micro_batches: 2", 2}}) {
    SCOPED_TRACE(layout);
    proto::RunOptions options = ForSteps(4);
    options.set_communication_thread(true);
    options.set_trace_ops(true);
    const Timeline timeline = TracedRun({}, Trained(Gpt(), train), 4, layout, options).value();
    for (const RankTimeline& rank : timeline) {
      const Links links(rank);
      for (int index = 0; index < rank.firings.size(); ++index) {
        const Span& firing = rank.firings[index];
        const Actor& actor = rank.ActorOf(firing);
        int arrivals = 0;
        for (const Message& message : links.MessagesTo(index)) {
          ASSERT_LE(rank.firings[message.from].end, firing.start + 1e-3);
          arrivals += message.releases ? 0 : 1;
        }
        ASSERT_EQ(arrivals, std::ranges::count_if(actor.inputs, [&](int input) {
                    return rank.registers[input].per_micro_batch || firing.micro_batch == 0;
                  }));
        ASSERT_EQ(links.Of(index).ops.size(), actor.ops.size());
      }
      std::vector<std::vector<SlotUse>> uses(rank.registers.size());
      for (const SlotUse& use : links.SlotUses()) {
        std::vector<SlotUse>& earlier = uses[use.register_index];
        const size_t slots = rank.registers[use.register_index].slots;
        if (earlier.size() >= slots) {
          ASSERT_LE(earlier[earlier.size() - slots].end.value(), use.start + 1e-3);
        }
        earlier.push_back(use);
      }
    }
    const Report report = Analyze(timeline);
    EXPECT_EQ(report.stages, std::string_view(layout).ends_with("pipeline=2") ? 2 : 1);
    EXPECT_EQ(report.gradients.at(0).synchronizations, synchronizations);
    EXPECT_TRUE(std::ranges::any_of(report.ops, [](const OpReport& op) {
      return op.name.starts_with("h1.up + ") && op.kind == "matmul" && op.flops_per_second > 0;
    }));
  }
}

TestJob LoopThatCommunicates() {
  TestJob job;
  job.Variable("x", {{4}, {1, 2, 3, 4}}, WithSbp("S(0)"));
  job.Op("constant { dtype: I64 }", {}, "", "zero");
  job.Output(job.Op(R"(output: "y" while_loop {
      max_iterations: 3
      condition {
        input: ["h", "i"] output: "more"
        op { output: "three" constant { dtype: I64 value: 3 } }
        op { output: "more" input: ["i", "three"] less {} } }
      body {
        input: ["h", "i"] output: ["next", "j"]
        op { output: "one" constant { dtype: I64 value: 1 } }
        op { output: "j" input: ["i", "one"] add {} }
        op { output: "middle" input: "h" mean {} }
        op { output: "moved" input: ["h", "middle"] mul {} }
        op { output: "next" input: "moved" tanh {} } } })",
                    {"x", "zero"}, "", "end"));
  return job;
}

TEST(Recording, FollowsALoopThatCommunicates) {
  proto::RunOptions options = ForSteps(3);
  options.set_trace_ops(true);
  const Report report = Analyze(TracedRun({}, LoopThatCommunicates(), 2, "", options).value());
  const auto next = std::ranges::find(report.ops, "chain", &OpReport::kind);
  ASSERT_NE(next, report.ops.end());
  EXPECT_EQ(next->name, "moved + next");
  EXPECT_EQ(next->calls, 3);
  const StepParts& parts = report.ranks[1].mean;
  EXPECT_GT(parts.communication_ms, 0);
  EXPECT_NEAR(parts.compute_ms + parts.communication_ms, parts.step_ms, 1e-6);
}

TEST(Recording, AllocatesNothingInAStep) {
  std::vector<int64_t> counts;
  counts.reserve(100);
  const Process process{.before_firing = [&](int rank, const proto::Actor& actor) {
    if (rank == 0 && actor.name() == "begin step") counts.push_back(AllocationCount());
  }};
  proto::RunOptions options = ForSteps(10);
  options.set_trace_ops(true);
  ASSERT_TRUE(TracedRun({}, LoopThatCommunicates(), 2, "", options, process).ok());
  EXPECT_EQ(counts.at(9), counts.at(3));
}

TEST(LastFirings, AreWrittenWhenARunFails) {
  const ScratchFolder folder;
  TestJob job = Trained(Gpt());
  job.data["ids"].values.back() = 999;
  std::ostringstream notices;
  ASSERT_FALSE(TracedRun(folder, job, 2, "data=2", ForSteps(9), {.notices = &notices}).ok());
  EXPECT_THAT(notices.str(), HasSubstr("troupe trace " + folder / "crash"));
  const Report report = Analyze(ReadTrace(folder / "crash").value());
  EXPECT_EQ(report.ranks.size(), 2);
  EXPECT_THAT(report.findings.at(0).text, testing::ContainsRegex("failed: step 3: .*999"));

  // A later run of one rank leaves rank 1's old file behind.
  ASSERT_FALSE(TracedRun(folder, job, 1, "", ForSteps(9)).ok());
  EXPECT_EQ(ReadTrace(folder / "crash").value().size(), 1);
}

TEST(LastFirings, NameTheActorThatIsStuck) {
  const ScratchFolder folder;
  const proto::Plan plan = ForecastOf(Trained(Gpt()), 1).value().FullestPlan();
  const int stuck = plan.actor_size() - 1;
  proto::RunOptions options;
  options.set_crash_dir(folder.path());
  ASSERT_TRUE(RunOnThreads(1, [&](Transport& host) {
                const std::unique_ptr<Rank> rank = Rank::Open(host, nullptr, options).value();
                const std::unique_ptr<Trace> trace = Trace::Open(plan, options, *rank, 0).value();
                for (int64_t step = 0; step < 9999; ++step) {
                  const Trace::Scope firing(trace.get(), {stuck, step, 0});
                }
                const Trace::Scope firing(trace.get(), {stuck, 9999, 0});
                std::thread([&] {
                  EXPECT_THAT(rank->diagnostics.Collect(), HasSubstr(folder.path().string()));
                }).join();
                return absl::OkStatus();
              }).ok());
  const Timeline timeline = ReadTrace(folder.path()).value();
  EXPECT_EQ(timeline[0].firings.size(), SpanLog::kRingSpans + 1);
  const Finding failure = Analyze(timeline).findings.at(0);
  EXPECT_THAT(failure.text, HasSubstr("'" + plan.actor(stuck).name() + "' of step 10000"));
  EXPECT_THAT(failure.ranks, ElementsAre(0));
}

TEST(Clocks, AreAlignedWithinTheErrorThatTheyReport) {
  constexpr int64_t kHour = 3'600'000'000'000;
  const std::vector<int64_t> offsets = {5 * kHour, 5 * kHour, -kHour, 9 * kHour};
  ASSERT_TRUE(RunOnThreads(4, [&](Transport& host) {
                const int64_t offset = offsets[host.rank()];
                const ClockReading reading =
                    ReadClocks(host, [&] { return SteadyNanoseconds() + offset; }).value();
                EXPECT_LE(std::abs(ReferenceTime(offset, reading, reading) - offsets[0]),
                          reading.error + 1);
                EXPECT_LT(reading.error, offset == offsets[0] ? 1 : 1'000'000'000);
                return absl::OkStatus();
              }).ok());
  // This clock runs a quarter fast.
  EXPECT_EQ(ReferenceTime(1500, {1000, 0}, {2000, 800}), 400);
}

// A device whose marks fall at 0, 10, 20 and so on.
class FakeGpuStream : public HostStream, public ProfiledStream {
 public:
  struct Timer : StreamTimer {
    void Mark() override { times.push_back(10 * std::ssize(times)); }
    absl::StatusOr<std::vector<int64_t>> Finish() override { return times; }
    std::vector<int64_t> times;
  };

  absl::StatusOr<std::unique_ptr<StreamTimer>> NewTimer(int64_t /*most_marks*/) override {
    return std::make_unique<Timer>();
  }
  void PushRange(const char* name) override { absl::StrAppend(&ranges, "(", name); }
  void PopRange() override { ranges += ")"; }

  std::string ranges;
};

TEST(SpanLog, TakesADevicesTimesUntilItIsFull) {
  FakeGpuStream stream;
  SpanLog log(stream);
  ASSERT_TRUE(log.PrepareTrace(3).ok());
  for (const int64_t step : {0, 1, 2}) {
    log.Begin({.step = step}, SpanLog::kWholeFiring, step > 0, "actor");
    log.Begin({.step = step}, 0, step > 0, "op");
    log.End();
    log.End();
  }
  EXPECT_EQ(stream.ranges, "(actor(op))(actor(op))(actor(op))");
  EXPECT_TRUE(log.overflowed());
  EXPECT_EQ(log.LastSpans().size(), 6);
  const std::vector<SpanLog::Span> spans = log.TakeTrace().value();
  std::vector<int64_t> times;
  for (const SpanLog::Span& span : spans) times.insert(times.end(), {span.start, span.end});
  EXPECT_THAT(times, ElementsAre(0, 30, 10, 20, 40, 50));
}

}  // namespace
}  // namespace troupe::inspect
