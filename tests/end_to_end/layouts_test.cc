// A GPT trains alike in every layout, and its actors overlap as they should.

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "runtime/drivers/process.h"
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

// Holds firings until so many are under way at once. Only firings that may overlap can meet, and
// they do however the machine schedules them.
class Meeting {
 public:
  explicit Meeting(int firings) : missing_(firings) {}

  void Attend() {
    std::unique_lock lock(mutex_);
    --missing_;
    arrived_.notify_all();
    if (!arrived_.wait_for(lock, std::chrono::seconds(20), [&] { return missing_ <= 0; }))
      gave_up_ = true;
  }
  bool TookPlace() const { return missing_ == 0 && !gave_up_; }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  int missing_;
  bool gave_up_ = false;
};

RunSettings OneStep(const std::string& layout, const FiringHook& before_firing) {
  return {.layout = layout,
          .steps = 1,
          .communication_thread = true,
          .adjust = [=](proto::RunOptions&, Process& process) {
            process.before_firing = before_firing;
          }};
}

TEST(Pipeline, RunsOneForwardOneBackward) {
  constexpr int kStages = 4;
  struct Stage {
    std::map<std::string, int> firings;  // By actor.
    int begun = 0;                       // Of the micro-batches' forward passes.
    int returned = 0;                    // Of their backward passes.
    int most_held = 0;
  };
  std::vector<Stage> stages(kStages);
  // While the last stage has the first micro-batch, each stage before it has the next.
  Meeting all_at_work(kStages);
  const auto note = [&](int rank, const proto::Actor& actor) {
    if (actor.stream() != proto::Actor::COMPUTE || !actor.per_micro_batch()) return;
    Stage& stage = stages[rank];
    int& count = actor.role() == proto::Actor::FORWARD ? stage.begun : stage.returned;
    const int firing = ++stage.firings[absl::StrCat(actor.phase(), actor.name())];
    if (firing <= count) return;
    count = firing;
    stage.most_held = std::max(stage.most_held, stage.begun - stage.returned);
    if (actor.role() == proto::Actor::FORWARD && firing == kStages - rank) all_at_work.Attend();
  };
  const TestJob job = Trained(Gpt({.batch = 16, .time = 32, .width = 64, .layers = 8}),
                              "micro_batches: 8 pipeline { schedule: ONE_F_ONE_B }");
  ASSERT_EQ(RunJob(job, kStages, OneStep("pipeline=4", note)).status(), absl::OkStatus());
  EXPECT_TRUE(all_at_work.TookPlace());
  for (int rank = 0; rank < kStages; ++rank) {
    EXPECT_EQ(stages[rank].returned, 8);
    EXPECT_EQ(stages[rank].most_held, kStages - rank);
  }
}

TEST(Zero, GathersWhileEarlierLayersWork) {
  const TestJob job = Trained(Gpt(), "zero: 3");
  const auto actors = PlanOf(job, 2, "data=2").actor();
  const auto is_gather = [](const proto::Actor& actor) {
    return actor.role() == proto::Actor::FORWARD && actor.name().starts_with("move h1.");
  };
  ASSERT_GT(std::ranges::count_if(actors, is_gather), 1);
  const auto gather = std::ranges::find_if(actors, is_gather);
  const auto work =
      std::ranges::find(gather, actors.end(), proto::Actor::COMPUTE, &proto::Actor::stream);
  Meeting overlap(2);
  const auto note = [&](int rank, const proto::Actor& actor) {
    const auto is = [&](const proto::Actor& other) {
      return actor.name() == other.name() && actor.role() == other.role();
    };
    if (rank == 0 && (is(*gather) || is(*work))) overlap.Attend();
  };
  ASSERT_EQ(RunJob(job, 2, OneStep("data=2", note)).status(), absl::OkStatus());
  EXPECT_TRUE(overlap.TookPlace());
}

TEST(Buckets, HoldTotalsBesideAGradientThatIsMadeOnce) {
  TestJob job;
  std::mt19937 random(1);
  job.Input("x", Uniform({8, 4}, random, -1, 1), 4);
  std::string x = "x";
  for (const char* name : {"first", "turned", "last"}) {
    std::string weight = job.Variable(name, Uniform({4, 4}, random, -1, 1));
    if (weight == "turned") weight = job.Op("transpose { perm: [1, 0] }", {weight});
    x = job.Op("tanh {}", {job.Op("matmul {}", {x, weight})});
  }
  job.Train(job.Op("sum {}", {x}), "steps: 2 sgd { lr: 0.1 } micro_batches: 2 zero: 0");
  const absl::StatusOr<RunResult> result = RunJob(job, 2, {.layout = "data=2"});
  ASSERT_EQ(result.status(), absl::OkStatus());
  EXPECT_EQ(Difference(*result, RunJob(job, 1).value()), "");
}

TEST(Zero, SharesOutLargeUpdatesUnlessTheJobSaysNot) {
  const TestJob model = Gpt({.width = 64});
  const proto::Plan shared = PlanOf(Trained(model), 2, "data=2");
  const proto::Plan whole = PlanOf(Trained(model, "zero: 0"), 2, "data=2");
  EXPECT_EQ(whole.memory().optimizer_bytes(), PlanOf(Trained(model)).memory().optimizer_bytes());
  EXPECT_LT(shared.memory().optimizer_bytes(), whole.memory().optimizer_bytes() * 6 / 10);
  EXPECT_LE(SentBytes(shared), SentBytes(whole));
  std::map<std::string, int> reductions;
  for (const proto::Collective& collective : CollectivesOf(shared)) {
    for (const std::string& variable : collective.gradients()) ++reductions[variable];
  }
  EXPECT_EQ(reductions.size(), shared.variable_size());
  for (const auto& [variable, count] : reductions) EXPECT_EQ(count, 1) << variable;
  EXPECT_EQ(Difference(RunJob(Trained(model), 3, {.layout = "data=3"}).value(),
                       RunJob(Trained(model), 1).value()),
            "");
}

}  // namespace
}  // namespace troupe
