// What the passes make of a job, as seen in its plans.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "job/compile.h"
#include "job/plan/plan.h"
#include "job/report/simulate.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

using Counts = std::map<std::string, int>;
using testing::HasSubstr;

Forecast Planned(const TestJob& job, int ranks, const std::string& layout = "",
                 bool recompute = false) {
  absl::StatusOr<Forecast> forecast = ForecastOf(job, ranks, layout, recompute);
  EXPECT_TRUE(forecast.ok()) << forecast.status();
  return std::move(forecast).value();
}

Counts KindsIn(const proto::Plan& plan) {
  Counts counts;
  for (const proto::Collective& collective : CollectivesOf(plan)) ++counts[KindName(collective)];
  return counts;
}

Counts ReductionsIn(const proto::Plan& plan) {
  Counts counts;
  for (const proto::Collective& collective : CollectivesOf(plan)) {
    for (const std::string& name : collective.gradients()) ++counts[name];
  }
  return counts;
}

Counts EachWeight(const TestJob& job, int times) {
  Counts counts;
  for (const auto& entry : job.weights) counts[entry.first] = times;
  return counts;
}

TEST(DataParallel, ReducesEachGradientOnceInOneBucket) {
  for (const std::string micro_batches : {"1", "4"}) {
    const TestJob job = Trained(Gpt(), "micro_batches: " + micro_batches);
    const proto::Plan plan = Planned(job, 3, "data=3").plans[0];
    EXPECT_EQ(ReductionsIn(plan), EachWeight(job, 1));
    EXPECT_EQ(KindsIn(plan), (Counts{{"all_reduce", 2}}));  // The other counts the labels.
  }
}

TEST(DataParallel, KeepsAnUnevenBatchSplitThroughAReshape) {
  TestJob job;
  job.text =
      R"x(input { name: "x" shape: [13, 5, 4] sbp: "S(0)" } variable { name: "w" shape: [4, 4] })x";
  const std::string flat = job.Op("reshape { shape: [-1, 4] }", {"x"});
  job.Train(job.Op("mean {}", {job.Op("tanh {}", {job.Op("matmul {}", {flat, "w"})})}));
  EXPECT_EQ(KindsIn(Planned(job, 2).plans[0]), (Counts{{"all_reduce", 1}}));
}

TEST(Zero, ShardsTheUpdatesOfLargeVariablesByDefault) {
  const auto kinds = [](int layers, int width, const std::string& settings) {
    TestJob job;
    job.text = absl::StrCat(R"x(input { name: "x" sbp: "S(0)" shape: [4, )x", width, "] }");
    std::string x = "x";
    for (int layer = 0; layer < layers; ++layer) {
      absl::StrAppend(&job.text, "variable { name: \"w", layer, "\" shape: [", width, ", ", width,
                      "] }");
      x = job.Op("matmul {}", {x, absl::StrCat("w", layer)});
    }
    job.Train(job.Op("sum {}", {x}), "steps: 1 " + settings);
    return KindsIn(Planned(job, 2).plans[0]);
  };
  const Counts whole = {{"all_reduce", 1}};
  EXPECT_EQ(kinds(3, 64, "adamw { lr: 1 }"), (Counts{{"reduce_scatter", 3}, {"all_gather", 3}}));
  EXPECT_EQ(kinds(3, 64, "adamw { lr: 1 } zero: 0"), whole);
  EXPECT_EQ(kinds(3, 63, "adamw { lr: 1 }"), whole);
  EXPECT_FALSE(kinds(3, 64, "muon { lr: 1 }").contains("reduce_scatter"));
  EXPECT_EQ(kinds(1030, 64, "adamw { lr: 1 }")["reduce_scatter"], 1024);
}

TEST(Buckets, StartBeforeTheBackwardPassEnds) {
  TestJob job;
  job.text = R"x(input { name: "x" shape: [4, 2048] sbp: "S(0)" })x";
  std::string x = "x";
  for (int layer = 0; layer < 3; ++layer) {
    absl::StrAppend(&job.text, "variable { name: \"w", layer, "\" shape: [2048, 2048] }");
    x = job.Op("matmul {}", {x, absl::StrCat("w", layer)});
  }
  job.Train(job.Op("mean {}", {x}), "steps: 1 sgd { lr: 1 } zero: 0");
  const proto::Plan plan = Planned(job, 2).plans[0];
  std::string backward;
  for (const proto::Actor& actor : plan.actor()) {
    if (actor.role() == proto::Actor::BACKWARD)
      backward += actor.stream() == proto::Actor::COMPUTE ? 'c' : 'r';
  }
  EXPECT_EQ(backward, "crcrcr");
  // Gradients are computed in their buckets, so there is no second copy of them.
  EXPECT_LT(plan.memory().transient_bytes(), 1.01 * plan.memory().variable_bytes());
}

TEST(TensorParallel, NeedsTwoAllReducesABlockEachWayAndNeverGathersLogits) {
  const GptShape shape{.vocabulary = 400, .layers = 3, .by_hand = true};
  const proto::Plan plan = Planned(Trained(Gpt(shape)), 4).plans[0];
  EXPECT_EQ(KindsIn(plan), (Counts{{"all_reduce", 4 * shape.layers + 2}, {"all_gather", 1}}));
  for (const proto::Collective& collective : CollectivesOf(plan)) {
    EXPECT_LE(collective.bytes(), shape.batch * shape.time * shape.width * 4) << collective.cause();
  }
}

TEST(Reshards, SayWhyTheyAreThere) {
  TestJob job;
  job.text = R"x(variable { name: "up" shape: [1, 8] sbp: "S(1)" })x";
  job.Output(job.Op("softmax { axis: 1 }", {"up"}, WithSbp("B"), "chances"));
  const std::vector<proto::Collective> collectives = CollectivesOf(Planned(job, 2).plans[0]);
  ASSERT_EQ(collectives.size(), 1);
  EXPECT_EQ(collectives[0].cause(), "up is S(1) but softmax 'chances' needs B");
}

TEST(Reshards, SendTheLeastThatTheyCan) {
  constexpr int64_t kRanks = 4;
  constexpr int64_t kBytes = 64 * 64 * 4;
  const auto traffic = [](const std::string& from, const std::string& to) {
    TestJob job;
    const std::string source = job.Op("constant { shape: [64, 64] }", {}, WithSbp(from));
    job.Output(job.Op("identity {}", {source}, WithSbp(to)));
    int64_t bytes = 0;
    for (const auto& collective : CollectivesOf(Planned(job, kRanks).plans[0]))
      bytes += collective.sent_bytes();
    return bytes * kRanks;
  };
  EXPECT_EQ(traffic("S(0)", "B"), kBytes * (kRanks - 1));
  EXPECT_EQ(traffic("S(0)", "S(1)"), kBytes * (kRanks - 1) / kRanks);
  EXPECT_EQ(traffic("P", "S(1)"), kBytes * (kRanks - 1));
  EXPECT_EQ(traffic("P", "B"), 2 * kBytes * (kRanks - 1));
  EXPECT_EQ(traffic("B", "S(0)"), 0);
}

TEST(Zero, ScattersAndGathersAsEachStageSays) {
  const auto plan = [](int stage) {
    return Planned(Trained(Gpt(), absl::StrCat("micro_batches: 2 zero: ", stage)), 2, "data=2")
        .plans[0];
  };
  const TestJob job = Gpt();
  const auto bytes = [&](int stage, proto::Collective::Kind kind) {
    int64_t total = 0;
    for (const proto::Collective& collective : CollectivesOf(plan(stage)))
      total += collective.kind() == kind ? collective.bytes() : 0;
    return total;
  };
  int64_t all = 0;
  for (const auto& [name, weight] : job.weights) all += 4 * ElementCount(weight.shape);
  EXPECT_EQ(ReductionsIn(plan(1)), EachWeight(job, 1));
  EXPECT_EQ(bytes(1, proto::Collective::REDUCE_SCATTER), all);
  EXPECT_EQ(bytes(1, proto::Collective::ALL_GATHER), all);
  EXPECT_EQ(ReductionsIn(plan(2)), EachWeight(job, 2));
  EXPECT_EQ(bytes(2, proto::Collective::ALL_GATHER), all);
  EXPECT_EQ(ReductionsIn(plan(3)), EachWeight(job, 2));
  // The backward pass reads neither the positions nor any bias.
  int64_t unread = 0;
  for (const auto& [name, weight] : job.weights) {
    if (name.ends_with(".b") || name == "positions") unread += 4 * ElementCount(weight.shape);
  }
  EXPECT_EQ(bytes(3, proto::Collective::ALL_GATHER), 2 * (2 * all - unread));
}

TEST(Zero, HoldsLessAtEachStage) {
  std::vector<proto::Memory> memory;
  for (int stage = 0; stage <= 3; ++stage) {
    const TestJob job = Trained(Gpt({.time = 2, .width = 64, .layers = 8}),
                                absl::StrCat("micro_batches: 2 zero: ", stage));
    memory.push_back(Planned(job, 4, "data=4").plans[0].memory());
  }
  EXPECT_LT(memory[1].optimizer_bytes(), 0.3 * memory[0].optimizer_bytes());
  // Stage 2 saves most of a copy of the weights, in gradients, and stage 3 most of the gathered
  // one.
  const int64_t weights = memory[0].variable_bytes();
  EXPECT_LT(memory[2].transient_bytes(), memory[1].transient_bytes() - weights / 2);
  EXPECT_LT(memory[3].transient_bytes(), memory[2].transient_bytes() - weights / 2);
  EXPECT_GT(memory[1].variable_bytes(), weights);  // The gathered ones are no activations.
  EXPECT_LT(memory[3].variable_bytes(), 0.3 * weights);
  // One whole gradient more is held while its reduction overlaps the next layer's work.
  constexpr int64_t kLargestGradient = int64_t{64} * 256 * 4;
  EXPECT_LT(memory[3].transient_bytes() - kLargestGradient, memory[0].transient_bytes() / 2);
}

TEST(Pipeline, ReducesATiedGradientOnceAtItsOwner) {
  const Forecast forecast = Planned(Trained(Gpt(), "micro_batches: 4"), 4, "data=2,pipeline=2");
  for (const proto::Plan& plan : forecast.plans)
    EXPECT_EQ(ReductionsIn(plan)["tokens"], plan.rank() < 2 ? 1 : 0);
}

TEST(Pipeline, HasTheBubbleOfOneForwardOneBackward) {
  const GptShape shape{.batch = 16, .time = 32, .width = 32, .layers = 8};
  for (const int count : {2, 16}) {
    const Forecast forecast =
        ForecastWith(Trained(Gpt(shape), absl::StrCat("micro_batches: ", count)), 4,
                     {.layout = "pipeline=4", .schedule = "1f1b"});
    EXPECT_NEAR(forecast.bubble, 3.0 / (count + 3), 0.08);
  }
}

TEST(Recomputation, CutsActivationMemory) {
  const TestJob job = Trained(Gpt({.time = 64, .layers = 12}));
  EXPECT_LT(Planned(job, 1, "", true).plans[0].memory().activation_bytes(),
            0.3 * Planned(job, 1).plans[0].memory().activation_bytes());
}

TEST(Memory, KeepsNoTensorForItsShapeAlone) {
  constexpr int64_t kBytes = 1 << 20;
  TestJob job;
  job.text = R"(variable { name: "w" shape: [512, 512] })";
  std::string x = "w";
  for (int layer = 0; layer < 20; ++layer) {
    x = job.Op("transpose { perm: [1, 0] }",
               {job.Op("add {}", {x, job.Op("mean { axes: 0 }", {x})})});
  }
  job.Train(job.Op("sum {}", {x}));
  EXPECT_LT(Planned(job, 1).plans[0].memory().transient_bytes(), 5 * kBytes);
}

TEST(Forecast, StandsForEveryRank) {
  // The norms' 16 weights lie unevenly on a stage's ten ranks. Under ZeRO 3 the tied table reaches
  // the last stage in pieces, and no two ranks are alike.
  for (const auto& [zero, classes] : {std::pair(1, 12), {3, 20}}) {
    const TestJob job = Trained(Gpt({.batch = 14}), absl::StrCat("micro_batches: 2 zero: ", zero));
    const JobFile file = *LaidOut(job, 20, {.layout = "data=5,tensor=2,pipeline=2"});
    const Forecast forecast = *MakeForecast(file, 20, {});
    const Graph graph = *CompileStep(file, 20);
    EXPECT_LE(forecast.classes.size(), classes);
    for (size_t index = 0; index < forecast.classes.size(); ++index) {
      for (const int rank : forecast.classes[index]) {
        EXPECT_EQ(PeakBytes(*Lower(graph, file.job, {rank})), PeakBytes(forecast.plans[index]))
            << rank;
      }
    }
  }
}

TEST(Forecast, RefusesRanksThatCommunicateInDifferentOrders) {
  Forecast forecast = Planned(Trained(Gpt({.batch = 13})), 2, "data=2");
  ASSERT_EQ(forecast.plans.size(), 2);
  std::vector<proto::Collective*> collectives;
  for (proto::Actor& actor : *forecast.plans[1].mutable_actor()) {
    if (actor.stream() == proto::Actor::COMMUNICATION)
      collectives.push_back(actor.mutable_instruction()->rbegin()->mutable_collective());
  }
  collectives[0]->Swap(collectives[1]);
  const absl::Status status = Simulate(forecast.plans, forecast.hardware, true).status();
  EXPECT_THAT(status.message(), HasSubstr("could stall"));
  EXPECT_THAT(status.message(), HasSubstr("rank 1: actor 'move "));
}

TEST(Compiler, GivesTheSamePlanEveryTime) {
  const TestJob job = Trained(Gpt(), "micro_batches: 2 zero: 3");
  const auto plan = [&] {
    return Planned(job, 8, "data=2,tensor=2,pipeline=2").plans.back().SerializeAsString();
  };
  EXPECT_TRUE(plan() == plan());
}

}  // namespace
}  // namespace troupe
