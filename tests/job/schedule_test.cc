#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "job/plan/plan.h"
#include "job/report/simulate.h"
#include "job/schedule/in_flight.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

using testing::HasSubstr;
using Kind = Work::Kind;
constexpr double kNoLimit = std::numeric_limits<double>::infinity();

// A stage's forward pass, input gradients and weight gradients each take one second in all, and it
// holds one byte for a micro-batch until the last of them. Transfers are free.
PipelineModel EqualCosts(int stages, int64_t micro_batches, int chunks, bool in_a_v = false) {
  PipelineModel model = {.fixed_bytes = std::vector<double>(stages),
                         .micro_batches = micro_batches};
  const int count = stages * chunks;
  const double share = 1.0 / chunks;
  const auto add = [&](Kind kind, int chunk, int depth, int after) {
    const bool returns = in_a_v && chunk / stages % 2 == 1;
    Work work = {kind, returns ? stages - 1 - chunk % stages : chunk % stages, 0, depth, share};
    if (after >= 0) work.needs = {{after}};
    model.works.push_back(work);
    return static_cast<int>(model.works.size()) - 1;
  };
  int last = -1;
  for (int chunk = 0; chunk < count; ++chunk) {
    last = add(Kind::kForward, chunk, chunk, last);
    model.chunks.push_back(
        {.forward = last, .activation_bytes = share, .weights_input_bytes = share});
  }
  for (int chunk = count - 1; chunk >= 0; --chunk) {
    model.chunks[chunk].backward = last = add(Kind::kBackward, chunk, 2 * count - 1 - chunk, last);
    // The first chunk sends nothing, so the compiler leaves its backward pass whole.
    if (chunk == 0) {
      model.works[last].seconds *= 2;
    } else {
      model.chunks[chunk].weights = add(Kind::kWeights, chunk, 2 * count - 1 - chunk, last);
    }
  }
  return model;
}

// With fixed slots: the sum over the fullest stage's chunks of the most that each ever holds.
double PeakOf(const PipelineModel& model, const ScheduleChoice& choice) {
  std::vector<double> bytes(model.fixed_bytes.size());
  for (size_t index = 0; index < model.chunks.size(); ++index) {
    const PipelineModel::Chunk& chunk = model.chunks[index];
    const std::optional<int> end = choice.defers[index] ? chunk.weights : chunk.backward;
    int held = 0;
    int most = 0;
    for (const WorkOrder::Turn& turn : choice.order.turns) {
      if (turn.work == chunk.forward) most = std::max(most, ++held);
      if (turn.work == end) --held;
    }
    EXPECT_EQ(held, 0);
    bytes[model.works[chunk.forward].stage] += most * chunk.activation_bytes;
  }
  return std::ranges::max(bytes);
}

TEST(ListScheduler, IsNoWorseThanThePublishedSchedules) {
  for (const auto& [p, m] : {std::pair(2, 4), {4, 8}, {4, 16}, {8, 16}, {8, 32}}) {
    SCOPED_TRACE(absl::StrCat(p, " stages, ", m, " micro-batches"));
    const auto expect = [&](const PipelineModel& model, bool defers, double idle, double peak) {
      const ScheduleChoice choice =
          defers ? ZeroBubble(model, kNoLimit) : OneForwardOneBackward(model);
      EXPECT_LE(choice.order.seconds, 3 * m + idle);
      EXPECT_GE(choice.order.seconds, 3 * m);
      EXPECT_LE(PeakOf(model, choice), peak);
    };
    expect(EqualCosts(p, m, 1), false, 3 * (p - 1), p);         // 1F1B.
    expect(EqualCosts(p, m, 1), true, p - 1, p);                // ZB-H1.
    expect(EqualCosts(p, m, 2, true), true, 0.5 * (p - 1), p);  // ZB-V.
    // Interleaved chunks defer their weight gradients, unless the job asks for 1F1B.
    expect(EqualCosts(p, m, 2), true, p - 1, p);
    // Its two chunks are never full at once, but their slots are fixed: half a micro-batch more.
    expect(EqualCosts(p, m, 2), false, 1.5 * (p - 1), 1.5 * p);
  }
}

TEST(ListScheduler, DefersOnlyAsFarAsMemoryAllows) {
  const PipelineModel model = EqualCosts(4, 8, 1);
  PipelineModel heavy = model;
  for (PipelineModel::Chunk& chunk : heavy.chunks) chunk.gradient_bytes = 1;
  const double roomy = ZeroBubble(heavy, 8).order.seconds;
  const double tight = ZeroBubble(heavy, 4).order.seconds;
  EXPECT_EQ(roomy, ZeroBubble(model, kNoLimit).order.seconds);
  EXPECT_GT(tight, roomy);
  EXPECT_THAT(ZeroBubble(heavy, 0).defers, testing::Each(false));
}

TestJob Deep(int micro_batches) {
  return Trained(Gpt({.batch = 16, .time = 32, .width = 64, .layers = 8}),
                 absl::StrCat("micro_batches: ", micro_batches));
}

TEST(Schedules, ShortenTheBubble) {
  const auto plan = [](const std::string& schedule, std::optional<int> chunks = {}) {
    return ForecastWith(Deep(8), 4,
                        {.layout = "pipeline=4", .schedule = schedule, .chunks = chunks});
  };
  const Forecast plain = plan("1f1b");
  EXPECT_EQ(plain.plans[0].pipeline().schedule(), "1f1b");
  EXPECT_LT(plan("zero_bubble").bubble, 0.7 * plain.bubble);
  EXPECT_LT(plan("interleaved").bubble, 0.8 * plain.bubble);
  EXPECT_EQ(plan("interleaved").plans[0].pipeline().chunks(), 2);
  const Forecast unasked = plan("");
  EXPECT_LT(unasked.bubble, plain.bubble);
}

TEST(Schedules, TakeNoMoreMemoryUnasked) {
  for (const auto& [stages, count] : {std::pair(2, 2), {2, 8}, {3, 4}, {4, 4}, {4, 8}, {8, 16}}) {
    const std::string layout = absl::StrCat("pipeline=", stages);
    const Forecast plain =
        ForecastWith(Deep(count), stages, {.layout = layout, .schedule = "1f1b"});
    const Forecast unasked = ForecastWith(Deep(count), stages, {.layout = layout});
    for (const proto::Plan& plan : unasked.plans) {
      // The same buffers in another order leave other gaps in the arena.
      EXPECT_LE(PeakBytes(plan), 1.01 * PeakBytes(plain.FullestPlan()))
          << count << " micro-batches, stage " << plan.rank() << " of " << stages;
    }
  }
}

TEST(Schedules, AVKeepsATiedTableOnOneStage) {
  const auto sends_table = [](const RunSettings& settings) {
    return std::ranges::any_of(
        CollectivesOf(ForecastWith(Deep(4), 2, settings).plans[0]),
        [](const proto::Collective& each) { return each.cause().starts_with("tokens"); });
  };
  EXPECT_TRUE(sends_table({.layout = "pipeline=2", .schedule = "zero_bubble"}));
  EXPECT_FALSE(sends_table({.layout = "pipeline=2", .schedule = "zero_bubble", .chunks = 2}));
}

TEST(Schedules, ChunksPlacedByHandKeepBothRanksBusy) {
  TestJob job;
  job.text = R"(placement { name: "p0" ranks: 0 } placement { name: "p1" ranks: 1 }
                input { name: "x" shape: [2048, 256] })";
  std::string x = "x";
  for (int layer = 0; layer < 8; ++layer) {
    const std::string where = absl::StrCat("placement: \"p", layer / 2 % 2, "\"");
    absl::StrAppend(&job.text, "variable { name: \"w", layer, "\" shape: [256, 256] ", where, " }");
    x = job.Op("tanh {}", {job.Op("matmul {}", {x, absl::StrCat("w", layer)}, where)});
  }
  job.Train(job.Op("sum {}", {x}), "steps: 1 sgd { lr: 1 } micro_batches: 8");
  const Forecast forecast = ForecastWith(job, 2, {});
  EXPECT_EQ(forecast.plans[0].pipeline().chunks(), 2);
  EXPECT_LT(forecast.bubble, 0.12);
}

TEST(Cuts, SendOnlyTheResidualStream) {
  for (const int stages : {2, 3, 5, 7}) {
    const Forecast forecast =
        ForecastWith(Deep(2), stages, {.layout = absl::StrCat("pipeline=", stages)});
    for (int stage = 1; stage + 1 < stages; ++stage) {
      // One tensor in and one out, each way, for each micro-batch.
      EXPECT_EQ(CollectivesOf(forecast.plans[stage]).size(), 4 * 2) << stage << " of " << stages;
      EXPECT_EQ(SentBytes(forecast.plans[stage]) / (16 * 32 * 64 * 4), 2);
    }
  }
}

TEST(DryRun, RefusesAMessageWithOneEnd) {
  for (const int rank : {0, 1}) {
    Forecast forecast = ForecastWith(Deep(2), 2, {.layout = "pipeline=2"});
    proto::Actor& mover =
        *std::ranges::find_if(*forecast.plans[rank].mutable_actor(), [](const proto::Actor& actor) {
          return actor.stream() == proto::Actor::COMMUNICATION && actor.per_micro_batch();
        });
    mover.clear_instruction();
    EXPECT_THAT(Simulate(forecast.plans, forecast.hardware, true).status().message(),
                HasSubstr(rank == 1 ? "rank 0 sends to rank 1, which has no receive"
                                    : "rank 1 receives from rank 0, which has no send"));
  }
}

}  // namespace
}  // namespace troupe
