// What each axis of --layout, and ZeRO, send and hold.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "job/compile.h"
#include "job/kinds/layers.h"
#include "job/plan/plan.h"
#include "job/search/strategy.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

using testing::HasSubstr;
using Collective = proto::Collective;

int Count(const proto::Plan& plan, Collective::Kind kind) {
  return static_cast<int>(std::ranges::count(CollectivesOf(plan), kind, &Collective::kind));
}

double AttentionFlops(const proto::Plan& plan) {
  double flops = 0;
  for (const OpKind kind : {ops::kAttention, ops::kAttentionBackward}) {
    for (const proto::Instruction& each : Kernels(plan, kind)) flops += each.kernel().flops();
  }
  return flops;
}

TEST(ContextParallel, SharesOutActivationsAndAttentionAtABatchOfOne) {
  for (const int64_t key_heads : {4, 2, 1}) {
    SCOPED_TRACE(key_heads);
    const TestJob job = Trained(
        Decoder({.batch = 1, .time = 2048, .key_heads = key_heads, .head_width = 16, .layers = 8}),
        "zero: 0");
    const proto::Plan alone = PlanOf(job);
    const JobFile file = *LaidOut(job, 4, {.layout = "context=4"});
    const Graph graph = *CompileStep(file, 4);
    for (int rank = 0; rank < 4; ++rank) {
      const proto::Plan plan = *Lower(graph, file.job, {rank});
      EXPECT_LT(plan.memory().activation_bytes(), 0.3 * alone.memory().activation_bytes());
      EXPECT_NEAR(AttentionFlops(plan) / AttentionFlops(alone), 0.25, 0.005);
      EXPECT_EQ(Count(plan, Collective::ALL_TO_ALL) > 0, key_heads == 4);
    }
  }
}

TEST(ContextParallel, NeverMovesTheLogits) {
  const DecoderShape shape = {.batch = 4, .time = 64};
  for (const Collective& collective :
       CollectivesOf(PlanOf(Trained(Decoder(shape)), 2, "context=2"))) {
    if (collective.kind() != Collective::ALL_TO_ALL) continue;
    EXPECT_LE(collective.bytes(), shape.batch * shape.time / 2 * 16 * 4) << collective.cause();
  }
}

TEST(Axes, AreRefusedWhereTheModelHasNothingToSplit) {
  EXPECT_THAT(LaidOut(Trained(Gpt()), 2, {.layout = "expert=2"}).status().message(),
              HasSubstr("expert=2 needs a routed_matmul"));
  TestJob job;
  job.text = R"(input { name: "x" shape: 4 } variable { name: "w" })";
  job.Train(job.Op("sum {}", {job.Op("mul {}", {"x", "w"})}));
  EXPECT_THAT(LaidOut(job, 2, {.layout = "context=2"}).status().message(),
              HasSubstr("context=2 needs"));
}

TEST(Axes, AreLeftOpenOnlyByOps) {
  TestJob job;
  job.text = R"(input { name: "x" shape: 4 sbp: "*" } output: "x")";
  EXPECT_THAT(ForecastOf(job, 2).status().message(), HasSubstr("only an op's output"));
}

TEST(ExpertParallel, ReducesAnExpertOnceAndOnlyAmongItsCopies) {
  for (const bool bias : {false, true}) {
    const DecoderShape shape = {.batch = 8, .experts = 8, .expert_bias = bias};
    const TestJob job = Trained(Decoder(shape));
    const proto::Plan plan = PlanOf(job, 8, "data=2,expert=4");
    std::map<std::string, int> reductions;
    for (const Collective& collective : CollectivesOf(plan)) {
      for (const std::string& name : collective.gradients()) {
        ++reductions[name];
        const auto& group = plan.group(collective.group()).rank();
        EXPECT_EQ(group.size(), name.find("experts") != std::string::npos ? 2 : 8) << name;
      }
      // A token travels once, and not once for each of its experts or as their hidden layer.
      if (collective.gradients().empty() && !collective.cause().starts_with("ZeRO")) {
        EXPECT_LE(collective.bytes(), shape.batch / 2 * shape.time * 16 * 4) << collective.cause();
      }
    }
    EXPECT_EQ(reductions.size(), job.weights.size());
    EXPECT_THAT(reductions, testing::Each(testing::Pair(testing::_, 1)));
  }
}

TEST(TensorParallel, SplitsAttentionWhoseProjectionsAreOneWeight) {
  const auto job = [](bool joint) {
    return Trained(Decoder({.batch = 8, .time = 64, .heads = 8, .joint = joint}));
  };
  const proto::Plan plan = PlanOf(job(true), 4, "tensor=4");
  EXPECT_DOUBLE_EQ(AttentionFlops(plan), AttentionFlops(PlanOf(job(true))) / 4);
  EXPECT_LT(SentBytes(plan), 1.03 * SentBytes(PlanOf(job(false), 4, "tensor=4")));
  EXPECT_LT(plan.memory().variable_bytes(), 0.33 * PlanOf(job(true)).memory().variable_bytes());
}

TEST(TensorParallel, SplitsNormsAlongTheSequenceAndSendsNoMoreForIt) {
  GptShape shape = {.time = 32, .width = 32, .vocabulary = 64};
  const proto::Plan plan = PlanOf(Trained(Gpt(shape)), 4, "tensor=4");
  for (const proto::Instruction& norm : Kernels(plan, ops::kLayerNorm))
    EXPECT_EQ(PartOf(plan, norm.input(0)).shape(1), shape.time / 4) << norm.name();
  EXPECT_EQ(Count(plan, Collective::ALL_TO_ALL), 0);
  shape.by_hand = true;
  EXPECT_LT(SentBytes(plan), 1.03 * SentBytes(PlanOf(Trained(Gpt(shape)), 4)));
}

TEST(TensorParallel, SumsInBF16OnlyOnRequest) {
  const auto sent = [](const std::string& more) {
    return SentBytes(
        PlanOf(Trained(Gpt({.time = 32, .layers = 4}), "precision: BF16 " + more), 2, "tensor=2"));
  };
  EXPECT_LT(sent("bf16_on_the_wire: true"), 0.8 * sent(""));
  EXPECT_THAT(ForecastOf(Trained(Gpt(), "bf16_on_the_wire: true"), 1).status().message(),
              HasSubstr("bf16_on_the_wire needs `precision: BF16`"));
}

TEST(Zero, GathersBF16BucketsInTheForwardPass) {
  const TestJob job = Trained(Gpt({.width = 64, .layers = 12}), "zero: 1 precision: BF16");
  const proto::Plan plan = PlanOf(job, 4, "data=4");
  EXPECT_LE(CollectivesOf(plan).size(), 50);
  int64_t gathered = 0;
  int64_t scattered = 0;
  for (const proto::Actor& actor : plan.actor()) {
    for (const proto::Instruction& instruction : actor.instruction()) {
      const Collective& collective = instruction.collective();
      if (collective.kind() == Collective::REDUCE_SCATTER) scattered += collective.bytes();
      if (collective.kind() != Collective::ALL_GATHER) continue;
      gathered += collective.bytes();
      EXPECT_EQ(actor.role(), proto::Actor::FORWARD);
    }
  }
  EXPECT_LT(gathered, 0.52 * scattered);
}

TEST(Zero, ShardsWithinAReplicaAndAgreesAcrossThemOnceAStep) {
  const TestJob job = Trained(Gpt({.batch = 16}), "zero: 3 micro_batches: 2");
  const proto::Plan plan = PlanOf(job, 8, "replica=2,data=4");
  EXPECT_EQ(plan.memory().state_bytes(), PlanOf(job, 4, "data=4").memory().state_bytes());
  ForEachCollective(plan, [&](const Collective& collective, int64_t times) {
    const bool crosses = std::ranges::max(plan.group(collective.group()).rank()) >= 4;
    EXPECT_EQ(crosses, collective.kind() == Collective::ALL_REDUCE) << collective.cause();
    EXPECT_TRUE(!crosses || times == 1) << collective.cause();
  });
}

TEST(Zero, LeavesAGpusStreamToTensorAndPipelineTraffic) {
  const TestJob job = Trained(Gpt(), "zero: 1 micro_batches: 2");
  const proto::Plan plan = PlanOf(job, 8, "data=2,tensor=2,pipeline=2", kGpu);
  int reductions = 0;
  for (const proto::Actor& actor : plan.actor()) {
    for (const proto::Instruction& instruction : actor.instruction()) {
      if (instruction.collective().gradients().empty()) continue;
      ++reductions;
      EXPECT_EQ(actor.stream(), proto::Actor::BACKGROUND);
      EXPECT_TRUE(plan.group(instruction.collective().group()).background());
    }
  }
  EXPECT_GT(reductions, 0);
  EXPECT_EQ(std::ranges::count(PlanOf(job, 2, "data=2", kGpu).actor(), proto::Actor::BACKGROUND,
                               &proto::Actor::stream),
            0);
}

}  // namespace
}  // namespace troupe
