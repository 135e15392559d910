#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <fstream>
#include <thread>

#include "absl/strings/str_replace.h"
#include "inspect/analyze.h"
#include "inspect/compare.h"
#include "inspect/document.h"
#include "tests/inspect/traced_run.h"
#include "tests/support/models.h"

namespace troupe::inspect {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;

struct Planted {
  std::string name;
  int ranks = 2;
  std::string layout;
  int micro_batches = 1;
  GptShape shape;
  int slow_rank = kNone;
  int slow_loader = kNone;
  // What the verdict must say, and nothing else.
  std::string kind;
  std::vector<int> blamed;
};

void PrintTo(const Planted& planted, std::ostream* out) { *out << planted.name; }

class Verdict : public testing::TestWithParam<std::tuple<Planted, bool>> {};

double FlopsOf(const proto::Actor& actor) {
  double flops = 0;
  for (const proto::Instruction& op : actor.instruction()) flops += op.kernel().flops();
  return flops;
}

// Sleep stands for compute, so ranks work side by side whatever the cores and their load.
TEST_P(Verdict, NamesThePlantedFaultAlone) {
  using Milliseconds = std::chrono::duration<double, std::milli>;
  constexpr Milliseconds kRankWork(120);
  const auto& [planted, communication_thread] = GetParam();
  const TestJob job =
      Trained(Gpt(planted.shape), absl::StrCat("micro_batches: ", planted.micro_batches));
  const proto::Plan whole = ForecastOf(job, 1).value().FullestPlan();
  double flops = 0;
  for (const int actor : whole.order()) flops += FlopsOf(whole.actor(actor));
  const Process process{.before_firing = [&](int rank, const proto::Actor& actor) {
    const double pace = rank == planted.slow_rank ? 2 : 1;
    std::this_thread::sleep_for(kRankWork * planted.ranks * pace * FlopsOf(actor) / flops);
    if (rank == planted.slow_loader && actor.name() == "load ids") {
      std::this_thread::sleep_for(2 * kRankWork / planted.micro_batches);
    }
  }};
  proto::RunOptions options = ForSteps(6);
  options.set_communication_thread(communication_thread);
  const Report report =
      Analyze(TracedRun({}, job, planted.ranks, planted.layout, options, process).value());

  SCOPED_TRACE(FormatText(DescribeRun(planted.name, report), 5));
  ASSERT_EQ(report.steps, 5);
  for (const RankReport& rank : report.ranks) {
    const StepParts& parts = rank.mean;
    EXPECT_NEAR(parts.compute_ms + parts.communication_ms + parts.data_ms + parts.bubble_ms,
                parts.step_ms, 1e-6);
  }
  ASSERT_EQ(report.findings.size(), planted.kind.empty() ? 0 : 1);
  for (const Finding& finding : report.findings) {
    EXPECT_EQ(finding.kind, planted.kind);
    EXPECT_EQ(finding.ranks, planted.blamed);
  }
}

TEST(PipelineVerdict, GoesByTheBubbleOfThePlannedSchedule) {
  const auto advice = [](const std::string& schedule) {
    const TestJob job = Trained(Gpt({.batch = 16, .time = 32, .width = 64, .layers = 8}),
                                "micro_batches: 2 pipeline { schedule: " + schedule + " }");
    const Report report = Analyze(TracedRun({}, job, 4, "pipeline=4", ForSteps(4), {}).value());
    return std::pair(report.planned_bubble, FormatText(DescribeRun("run", report), 5));
  };
  const auto [plain_bubble, plain] = advice("ONE_F_ONE_B");
  const auto [short_bubble, deferring] = advice("ZERO_BUBBLE");
  EXPECT_LT(short_bubble, plain_bubble);
  EXPECT_THAT(plain, HasSubstr("--schedule=zero_bubble"));
  EXPECT_THAT(deferring, HasSubstr("zero_bubble"));
  EXPECT_THAT(deferring, testing::Not(HasSubstr("--schedule=zero_bubble")));
}

INSTANTIATE_TEST_SUITE_P(
    Runs, Verdict,
    testing::Combine(
        testing::Values(
            Planted{.name = "Healthy", .layout = "data=2"},
            Planted{.name = "HealthyPipeline", .layout = "pipeline=2", .micro_batches = 8},
            Planted{.name = "SlowRank",
                    .ranks = 4,
                    .layout = "data=4",
                    .slow_rank = 2,
                    .kind = "slow_rank",
                    .blamed = {2}},
            Planted{.name = "SlowLoader",
                    .layout = "data=2",
                    .slow_loader = 1,
                    .kind = "slow_loader",
                    .blamed = {1}},
            // No cut can share out the head, which is most of the work.
            Planted{.name = "UnbalancedStages",
                    .layout = "pipeline=2",
                    .micro_batches = 8,
                    .shape = {.vocabulary = 1000},
                    .kind = "unbalanced_stages",
                    .blamed = {1}},
            Planted{.name = "OneMicroBatch", .layout = "pipeline=2", .kind = "few_micro_batches"},
            Planted{.name = "FewMicroBatches",
                    .ranks = 4,
                    .layout = "pipeline=4",
                    .micro_batches = 4,
                    .shape = {.layers = 4},
                    .kind = "few_micro_batches"}),
        testing::Bool()),
    [](const auto& info) {
      return std::get<0>(info.param).name + (std::get<1>(info.param) ? "WithThread" : "");
    });

// Two ranks that load, compute, reduce and update. In milliseconds from a step's start:
//
//           load   work    reduce   update
//   rank 0  ..0    0..4    4..11    11..12
//   rank 1  ..3    3..9    9..11    11..12
Timeline TwoRanks(int steps = 3) {
  Timeline timeline;
  for (int rank = 0; rank < 2; ++rank) {
    const Op reduction{.name = "g",
                       .kind = "all_reduce",
                       .bytes = 1000,
                       .id = "7",
                       .peers = {1 - rank},
                       .cause = "g is P",
                       .gradients = {"w"}};
    RankTimeline& mine = timeline.emplace_back(RankTimeline{
        .rank = rank,
        .ranks = 2,
        .device = "CPU",
        .actors = {{"load", 2, "forward", false, {}, {0}, {{"x", "load"}}},
                   {"work", kCompute, "forward", false, {0}, {1}, {{"y", "matmul", 12e6, 3000}}},
                   {"reduce", kCommunication, "backward", false, {1}, {2}, {reduction}},
                   {"update", kCompute, "update", false, {2}, {}, {{"w", "sgd"}}}},
        .registers = {{"x", 1}, {"y", 1}, {"g", 2}}});
    for (int step = 1; step <= steps; ++step) {
      const auto span = [&](int actor, int op, double start, double end) {
        return Span{actor, op, step, 0, 1000 * (12 * step + start), 1000 * (12 * step + end)};
      };
      const double loaded = rank == 0 ? 0 : 3;
      const double worked = rank == 0 ? 4 : 9;
      mine.firings.insert(mine.firings.end(),
                          {span(0, kNone, worked - 12, loaded), span(1, kNone, loaded, worked),
                           span(2, kNone, worked, 11), span(3, kNone, 11, 12)});
      mine.ops.push_back(span(2, 0, worked, 11));
    }
    SortSpans(mine);
  }
  return timeline;
}

std::string FileOf(const Timeline& timeline) {
  return absl::StrCat(kTraceHeader, FormatEvents(timeline[0]), kTraceSeparator,
                      FormatEvents(timeline[1]), kTraceFooter);
}

absl::StatusOr<Timeline> Read(const std::string& text) {
  const ScratchFolder folder;
  std::ofstream(folder / "trace.json") << text;
  return ReadTrace(folder / "trace.json");
}

auto Is(double value) { return DoubleNear(value, 1e-9 * (1 + value)); }

std::vector<double> Values(const StepParts& parts) {
  return {parts.step_ms, parts.compute_ms, parts.communication_ms,
          parts.data_ms, parts.bubble_ms,  parts.late_peer_ms};
}

TEST(Analysis, BlamesEachWaitOnItsCause) {
  Timeline timeline = Read(FileOf(TwoRanks())).value();
  const Report report = Analyze(timeline);
  EXPECT_EQ(report.first_step, 2);
  EXPECT_THAT(Values(report.ranks[0].mean), ElementsAre(12, 5, 7, 0, 0, 5));
  EXPECT_THAT(Values(report.ranks[1].mean), ElementsAre(12, 7, 2, 3, 0, 0));
  timeline[1].stage = 1;
  EXPECT_THAT(Values(Analyze(timeline).ranks[0].mean), ElementsAre(12, 5, 2, 0, 5, 0));

  std::vector<std::string> path;
  for (const PathEntry& entry : report.critical_path) {
    path.push_back(absl::StrCat(entry.actor, " on ", entry.rank, " for ", entry.duration_ms));
  }
  EXPECT_THAT(path, ElementsAre("load on 1 for 3", "work on 1 for 6", "reduce on 0 for 2",
                                "update on 0 for 1"));

  const CollectiveReport& reduction = report.collectives[0];
  EXPECT_THAT(
      (std::vector{reduction.calls, reduction.bytes, reduction.waiting_ms, reduction.transfer_ms}),
      ElementsAre(1, 1000, 5, 2));
  ASSERT_EQ(report.gradients.size(), 1);
  EXPECT_EQ(report.gradients[0].synchronizations, 1);
}

TEST(Analysis, NamesTheRegisterThatAnActorWaitedFor) {
  Report work = Analyze(TwoRanks());
  Report load = work;
  ASSERT_TRUE(KeepActors("y", work).ok());
  ASSERT_EQ(work.actors.size(), 2);
  EXPECT_EQ(work.actors[0].rank, 1);
  EXPECT_THAT(work.actors[0].starved_ms, Is(3));
  EXPECT_THAT(work.actors[0].flops_per_second, Is(2e9));
  EXPECT_THAT(work.actors[0].bytes_per_second, Is(5e5));
  EXPECT_EQ(work.actors[1].starved_ms, 0);
  EXPECT_THAT(FormatText(DescribeActors("t", work), 9),
              HasSubstr("starved of  input 'x' (1 slot)"));

  EXPECT_THAT(KeepActors("updates", load).message(), HasSubstr("did you mean 'update'"));
  ASSERT_TRUE(KeepActors("load", load).ok());
  EXPECT_THAT(load.actors[0].blocked_ms, Is(4));
  EXPECT_THAT(FormatText(DescribeActors("t", load), 9), HasSubstr("blocked on  output 'x'"));
}

TEST(Analysis, LeavesPausesAndPartialStepsOut) {
  Timeline timeline = TwoRanks(5);
  for (RankTimeline& rank : timeline) {
    for (std::vector<Span>* spans : {&rank.firings, &rank.ops}) {
      for (Span& span : *spans) {
        const double pause = span.step >= 4 ? 1e6 : 0;
        span.start += pause;
        span.end += pause;
      }
    }
  }
  timeline[1].firings.pop_back();
  const Report report = Analyze(timeline);
  EXPECT_EQ(report.last_step, 4);
  // After the pause, rank 0 waits 8 ms for a load that would otherwise have been done.
  EXPECT_THAT(report.between_steps_ms, Is(992));
  EXPECT_THAT(report.ranks[0].mean.data_ms, Is(8.0 / 3));
  EXPECT_EQ(report.ranks[0].median.data_ms, 0);
}

TEST(Analysis, NamesSlowTransfers) {
  Timeline timeline = TwoRanks();
  for (RankTimeline& rank : timeline) {
    for (std::vector<Span>* spans : {&rank.firings, &rank.ops}) {
      for (Span& span : *spans) {
        // Each reduction takes 100 ms longer.
        const auto earlier = static_cast<double>(span.step - 1);
        span.start += 1e5 * (earlier + (span.actor == 3 ? 1 : 0));
        span.end += 1e5 * (earlier + (span.actor >= 2 ? 1 : 0));
      }
    }
  }
  const Report slow = Analyze(timeline);
  ASSERT_EQ(slow.findings.size(), 1);
  EXPECT_THAT(slow.findings[0].text, HasSubstr("the all_reduce (g is P)"));

  const Comparison comparison = Compare(Analyze(TwoRanks()), slow);
  EXPECT_EQ(comparison.actor_ms[0].name, "reduce");
  EXPECT_THAT(comparison.actor_ms[0].after - comparison.actor_ms[0].before, Is(100));
  EXPECT_THAT(DescribeComparison(comparison, {}, {}).summary,
              testing::ContainsRegex("longer.*in communication"));
}

TEST(TraceFile, HasReadyTimesArrowsAndCounters) {
  const std::string text = FormatEvents(TwoRanks(2)[1]);
  for (const char* part : {
           R"("step":2,"ready":27000.000,"register":"x","awaited":"arrival")",
           R"("step":2,"ready":21000.000,"register":"x","awaited":"release")",
           R"({"ph":"s","pid":1,"tid":2,"cat":"arrival","name":"x","id":1,"ts":9000.000})",
           R"({"ph":"f","pid":1,"tid":0,"cat":"arrival","name":"x","id":1,"ts":15000.000,)",
           R"("pid":1,"tid":4,"name":"thread_name","args":{"name":"communication"})",
           R"("name":"g #2","ts":21000.000,"args":{"occupied slots":1})",
           R"("name":"g #2","ts":24000.000,"args":{"occupied slots":0})",
       }) {
    EXPECT_THAT(text, HasSubstr(part));
  }
}

TEST(TraceFile, RefusesWhatIsNotAWholeTrace) {
  const std::string good = FileOf(TwoRanks());
  const auto with = [&](const char* from, const char* to) {
    return absl::StrReplaceAll(good, {{from, to}});
  };
  const std::pair<std::string, std::string> cases[] = {
      {"", "is empty"},
      {"\x89PNG\r\n", "not a trace"},
      {"{\"step\": 1}\n{\"step\": 2}\n", "not a trace"},
      {R"({"traceEvents": [{"ph": "X", "name": 3, "actor": []}]})", "JSON, but not a trace"},
      {std::string(100'000, '['), "not a trace"},
      {good + "more", "damaged"},
      {with("\"version\":1", "\"version\":2"), "has format 2"},
      {with("\"actor\":3", "\"actor\":4"), "does not fit its rank's plan"},
      {with("\"dur\":1000.000", "\"dur\":-1"), "does not fit its rank's plan"},
      {with("\"inputs\":[2]", "\"inputs\":[3]"), "description is invalid"},
      {with("\"slots\":2", "\"slots\":0"), "description is invalid"},
      {with("\"ts\":", "\"when\":"), "key 'ts' not found"},
      {with("\"rank\":1", "\"rank\":0"), "rank 0 appears twice"}};
  for (const auto& [text, reason] : cases) {
    const absl::Status status = Read(text).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << reason;
    EXPECT_THAT(status.message(), testing::AllOf(HasSubstr("trace.json: "), HasSubstr(reason)));
  }
  for (size_t length = 1; length + 1 < good.size(); length += 101) {
    EXPECT_THAT(Read(good.substr(0, length)).status().message(), HasSubstr("truncated")) << length;
  }
  EXPECT_THAT(ReadTrace("absent.json").status().message(), HasSubstr("No such file"));
  EXPECT_THAT(ReadTrace(ScratchFolder().path()).status().message(), HasSubstr("has no file"));
}

// Whatever a sound file says of times, the parts add up and the analysis ends.
TEST(Analysis, SurvivesImpossibleTimes) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    Timeline timeline = TwoRanks();
    for (RankTimeline& rank : timeline) {
      for (std::vector<Span>* spans : {&rank.firings, &rank.ops}) {
        for (Span& span : *spans) {
          span.start = static_cast<double>(random() % 8);
          span.end = span.start + static_cast<double>(random() % 3);
        }
      }
      SortSpans(rank);
    }
    const Report report = Analyze(timeline);
    EXPECT_THAT(FormatText(DescribeRun("t", report), 9), testing::Not(HasSubstr("nan")));
    const StepParts& parts = report.ranks[0].mean;
    EXPECT_NEAR(parts.compute_ms + parts.communication_ms + parts.data_ms, parts.step_ms, 1e-9);
  }
}

}  // namespace
}  // namespace troupe::inspect
