// A GPT trains alike in every layout, and its actors overlap as they should.

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <thread>
#include <vector>

#include "tests/support/models.h"

namespace troupe {
namespace {

TEST(Gpt, TrainsAlikeInEveryLayout) {
  const GptShape shape{.dropout = 0.1};
  const RunResult alone = RunJob(Trained(Gpt(shape), "shuffle: true"), 1).value();
  ASSERT_EQ(alone.losses.size(), 4);
  const auto expect_alike = [&](const GptShape& variant, const std::string& train, int ranks,
                                const RunSettings& settings) {
    const absl::StatusOr<RunResult> result =
        RunJob(Trained(Gpt(variant), "shuffle: true " + train), ranks, settings);
    ASSERT_TRUE(result.ok()) << result.status();
    EXPECT_EQ(Difference(*result, alone), "") << settings.layout << " " << train;
  };
  expect_alike(shape, "", 3, {.layout = "data=3", .one_op_per_actor = true});
  expect_alike(shape, "", 3, {.layout = "tensor=3"});
  expect_alike(shape, "micro_batches: 8", 3, {.layout = "pipeline=3"});
  expect_alike({.dropout = 0.1, .by_hand = true, .sequence_split = true}, "", 4, {});
  for (int stage = 0; stage <= 3; ++stage) {
    expect_alike(shape, absl::StrCat("micro_batches: 4 zero: ", stage), 8,
                 {.layout = "data=2,tensor=2,pipeline=2",
                  .recompute = stage % 2 == 1,
                  .communication_thread = stage > 0});
  }
}

TEST(Gpt, RepeatsBitForBit) {
  const TestJob job = Trained(Gpt({.dropout = 0.1}), "micro_batches: 2");
  const RunSettings settings{.layout = "data=3,pipeline=2", .communication_thread = true};
  EXPECT_EQ(Difference(RunJob(job, 6, settings).value(), RunJob(job, 6, settings).value(), 0), "");
}

struct Span {
  int rank = 0;
  std::string name;
  std::string role;
  int micro_batch = -1;
  double start = 0;
  double end = 0;

  bool Overlaps(const Span& other) const { return start < other.end && other.start < end; }
};

// The firings of one stream in the second step. Every firing is slowed, so that firings which may
// overlap do, however few cores there are.
std::map<int, std::vector<Span>> SpansByStream(const TestJob& job, int ranks,
                                               const std::string& layout) {
  const RunSettings settings{.layout = layout,
                             .trace = true,
                             .communication_thread = true,
                             .before_firing = [](int, const std::string&) {
                               std::this_thread::sleep_for(std::chrono::milliseconds(1));
                             }};
  const nlohmann::json trace = nlohmann::json::parse(RunJob(job, ranks, settings).value().trace);
  std::map<int, std::vector<Span>> spans;
  for (const nlohmann::json& event : trace["traceEvents"]) {
    if (event.value("cat", "") != "actor" || event["args"]["step"] != 2) continue;
    const double start = event["ts"];
    spans[event["tid"]].push_back({event["pid"], event["name"], event["args"]["role"],
                                   event["args"].value("micro_batch", -1), start,
                                   start + event["dur"].get<double>()});
  }
  return spans;
}

TEST(Pipeline, RunsOneForwardOneBackward) {
  constexpr int kStages = 4;
  const std::vector<Span> spans =
      SpansByStream(Trained(Gpt({.layers = 4}), "micro_batches: 8"), kStages, "pipeline=4")[0];
  for (int stage = 0; stage < kStages; ++stage) {
    // A micro-batch is held from its first forward firing until its last backward one.
    std::map<int, Span> held;
    bool overlaps_next = false;
    for (const Span& span : spans) {
      if (span.rank != stage || span.micro_batch < 0) continue;
      held.emplace(span.micro_batch, span).first->second.end = span.end;
      overlaps_next |= std::ranges::any_of(spans, [&](const Span& other) {
        return other.rank == (stage + 1) % kStages && other.micro_batch >= 0 &&
               other.Overlaps(span);
      });
    }
    ASSERT_EQ(held.size(), 8);
    int64_t most = 0;
    for (const auto& [micro_batch, span] : held) {
      most = std::max(most, std::ranges::count_if(held, [&](const auto& other) {
                        return other.second.start <= span.start && span.start < other.second.end;
                      }));
    }
    EXPECT_EQ(most, kStages - stage);
    EXPECT_TRUE(overlaps_next) << stage;
  }
}

TEST(Zero, GathersWhileEarlierLayersWork) {
  auto spans = SpansByStream(Trained(Gpt(), "zero: 3"), 2, "data=2");
  int gathers = 0;
  int overlapped = 0;
  for (const Span& gather : spans[1]) {
    if (gather.rank != 0 || gather.role != "forward" || !gather.name.starts_with("move h1."))
      continue;
    ++gathers;
    if (std::ranges::any_of(
            spans[0], [&](const Span& work) { return work.rank == 0 && work.Overlaps(gather); }))
      ++overlapped;
  }
  EXPECT_EQ(gathers, 16);
  EXPECT_GT(overlapped, 0);
}

}  // namespace
}  // namespace troupe
