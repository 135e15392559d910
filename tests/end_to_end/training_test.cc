// Updates, evaluation and faults, against values that can be worked out by hand.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <string>

#include "tests/support/models.h"

namespace troupe {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointwise;

auto Near(const std::vector<double>& values) { return Pointwise(DoubleNear(1e-5), values); }

// The gradient of `a` is 3 and that of `b` is 4, whatever their values.
TestJob Slopes(const std::string& settings, const std::string& of_b = "") {
  TestJob job;
  const std::string a =
      job.Op("mul {}", {job.Variable("a", {{}, {1}}), job.Op("constant { value: 3 }", {})});
  const std::string b =
      job.Op("mul {}", {job.Variable("b", {{}, {1}}, of_b), job.Op("constant { value: 4 }", {})});
  job.Variable("unused", {{}, {1}});
  job.Train(job.Op("add {}", {a, b}), settings);
  return job;
}

std::vector<double> WeightsAfter(const TestJob& job) {
  const absl::StatusOr<RunResult> result = RunJob(job, 2);
  EXPECT_TRUE(result.ok()) << result.status();
  std::vector<double> values;
  for (const auto& [name, tensor] : result.value().weights) values.push_back(tensor.values[0]);
  return values;
}

TEST(Sgd, KeepsMomentumAndDecaysUnusedWeights) {
  EXPECT_THAT(WeightsAfter(Slopes("steps: 2 sgd { lr: 0.1 momentum: 0.5 }")), Near({0.25, 0, 1}));
  EXPECT_THAT(WeightsAfter(Slopes("steps: 1 sgd { lr: 0.1 weight_decay: 1 }")),
              Near({0.6, 0.5, 0.9}));
}

TEST(AdamW, TakesEachVariablesOwnSettings) {
  const std::string settings = "steps: 1 adamw { lr: 0.1 weight_decay: 0.5 }";
  EXPECT_THAT(WeightsAfter(Slopes(settings, "weight_decay: 0 lr_scale: 2")),
              Near({0.85, 0.8, 0.95}));
  EXPECT_THAT(WeightsAfter(Slopes(settings, "frozen: true")), Near({0.85, 1, 0.95}));
}

TEST(Clipping, ScalesByTheNormOfAllGradients) {
  const TestJob job = Slopes("steps: 1 clip_norm: 1 sgd { lr: 1 }");
  EXPECT_THAT(RunJob(job, 3)->gradient_norms, Near({5}));
  EXPECT_THAT(WeightsAfter(job), Near({0.4, 0.2, 1}));
}

TEST(Schedule, WarmsUpAndThenDecays) {
  const auto rates = [](const std::string& decay) {
    const std::vector<double> losses =
        RunJob(Slopes("steps: 7 sgd { lr: 0.04 } schedule { warmup_steps: 2 decay_steps: 5 "
                      "final_lr: 0.01 decay: " +
                      decay + "}"),
               1)
            ->losses;
    std::vector<double> used;
    for (size_t step = 1; step < losses.size(); ++step)
      used.push_back((losses[step - 1] - losses[step]) / 25);
    return used;
  };
  EXPECT_THAT(rates("LINEAR"), Near({0.02, 0.04, 0.03, 0.02, 0.01, 0.01}));
  EXPECT_THAT(rates("COSINE"), Near({0.02, 0.04, 0.0325, 0.0175, 0.01, 0.01}));
}

TEST(MicroBatches, DivideByCountsOfTheWholeStep) {
  TestJob job;
  const std::string mask = job.Input("mask", {{4}, {1, 1, 1, 0}}, 4, WithSbp("S(0)"));
  const std::string x = job.Input("x", {{4}, {1, 2, 6, 50}}, 4, WithSbp("S(0)"));
  const std::string kept =
      job.Op("mul {}", {job.Op("mul {}", {x, mask}), job.Variable("w", {{}, {2}})});
  job.Output(kept);
  job.Train(job.Op("div {}", {job.Op("sum {}", {kept}), job.Op("sum {}", {mask})}),
            "steps: 1 micro_batches: 2 sgd { lr: 1 }");
  RunResult result = RunJob(job, 3).value();
  EXPECT_THAT(result.losses, Near({6}));
  EXPECT_THAT(result.weights["w"].values, Near({-1}));
  EXPECT_THAT(result.outputs[kept].values, ElementsAre(2, 4, 12, 0));
}

TEST(Evaluation, CountsEachSampleOnceWithDropoutOff) {
  // Of the 11 held-out samples, 2 are ignored, 6 are right by a margin of 1, and 3 are as wrong.
  TestTensor logits{{22, 2}};
  for (int row = 0; row < 22; ++row) logits.values.insert(logits.values.end(), {1, 0});
  TestTensor labels{{22}, std::vector<double>(11), DType::kI64};
  labels.values.insert(labels.values.end(), {-100, -100, 0, 1, 0, 0, 0, 0, 1, 0, 1});
  TestJob job;
  job.text = "evaluation { every: 1 held_out_fraction: 0.5 }";
  const std::string x =
      job.Op("mul {}", {job.Input("x", logits, 4), job.Variable("w", {{2}, {1, 1}})});
  job.Train(
      job.Op("cross_entropy {}", {job.Op("dropout { rate: 0.5 }", {x}), job.Input("y", labels, 4)}),
      "steps: 2 zero: 3 sgd { lr: 0 }");
  for (const int ranks : {1, 2, 3, 5}) {
    const std::string metrics = RunJob(job, ranks, {.layout = "data=-1"}).value().metrics;
    EXPECT_THAT(Column(metrics, "evaluation_samples"), ElementsAre(11, 11));
    EXPECT_THAT(Column(metrics, "evaluation_accuracy"), Near({6.0 / 9, 6.0 / 9}));
    const double loss = std::log(1 + std::exp(-1)) + 3.0 / 9;
    EXPECT_THAT(Column(metrics, "evaluation_loss"), Near({loss, loss}));
  }
}

// The held-out rows are 1, 2, 3, 4 and 10, and the mask keeps 1, 2 and 10.
TestJob HeldOut(int64_t batch, int micro_batches,
                const std::function<std::string(TestJob&)>& loss) {
  TestJob job;
  job.text = "evaluation { held_out_fraction: 0.5 }";
  job.Op("mul {}",
         {job.Input("rows", {{10}, {1, 1, 1, 1, 1, 1, 2, 3, 4, 10}}, batch),
          job.Variable("w", {{}, {1}})},
         "", "x");
  job.Input("mask", {{10}, {1, 1, 1, 1, 1, 1, 1, 0, 0, 1}}, batch);
  job.Train(loss(job), absl::StrCat("steps: 1 sgd { lr: 0 } micro_batches: ", micro_batches));
  return job;
}

std::vector<double> HeldOutLoss(const TestJob& job, int ranks) {
  const absl::StatusOr<RunResult> result = RunJob(job, ranks, {.layout = "data=-1"});
  EXPECT_TRUE(result.ok()) << result.status();
  return Column(result.value_or(RunResult()).metrics, "evaluation_loss");
}

TEST(Evaluation, TreatsTheHeldOutRowsAsOneBatch) {
  const auto masked_mean = [](TestJob& job) {
    return job.Op("div {}", {job.Op("sum {}", {job.Op("mul {}", {"x", "mask"})}),
                             job.Op("sum {}", {"mask"})});
  };
  const auto sum = [](TestJob& job) { return job.Op("sum {}", {"x"}); };
  const auto variance = [](TestJob& job) {
    const std::string centred = job.Op("sub {}", {"x", job.Op("mean {}", {"x"})});
    return job.Op("mean {}", {job.Op("mul {}", {centred, centred})});
  };
  for (const int64_t batch : {1, 2, 4}) {
    for (const int ranks : {1, 3}) {
      const int micro_batches = batch == 4 ? 2 : 1;
      EXPECT_THAT(HeldOutLoss(HeldOut(batch, micro_batches, masked_mean), ranks), Near({13.0 / 3}));
      EXPECT_THAT(HeldOutLoss(HeldOut(batch, micro_batches, sum), ranks), Near({20}));
      EXPECT_THAT(HeldOutLoss(HeldOut(batch, 1, variance), ranks), Near({10}));
    }
  }
}

TEST(Evaluation, SamplesAlikeWhateverTheBatch) {
  const auto drawn = [](TestJob& job) {
    const std::string logits = job.Op("mul {}", {job.Op("reshape { shape: [-1, 1] }", {"mask"}),
                                                 job.Op("constant { shape: 1000 }", {})});
    const std::string ids = job.Op("cast { to: F32 }", {job.Op("sample {}", {logits})});
    return job.Op("sum {}", {job.Op("mul {}", {job.Op("reshape { shape: -1 }", {ids}), "x"})});
  };
  const std::vector<double> whole = HeldOutLoss(HeldOut(5, 1, drawn), 1);
  ASSERT_THAT(whole, ElementsAre(testing::Gt(100)));
  EXPECT_EQ(HeldOutLoss(HeldOut(2, 1, drawn), 2), whole);
  EXPECT_EQ(HeldOutLoss(HeldOut(4, 4, drawn), 1), whole);
}

TEST(PartialSums, KeepInfinityAsOneRankDoes) {
  for (const auto& [kind, operand] :
       {std::pair<const char*, double>("mul {}", INFINITY), {"div {}", 0}}) {
    TestJob job;
    const std::string sum = job.Op("sum {}", {job.Input("x", {{2}, {3, 0}}, 2, WithSbp("S(0)"))});
    job.Output(job.Op(kind, {sum, job.Variable("w", {{}, {operand}})}, "", "y"));
    EXPECT_THAT(RunJob(job, 2).value().outputs.at("y").values, ElementsAre(INFINITY)) << kind;
  }
}

TestJob Normalised(const std::string& settings, const std::string& train) {
  TestJob job;
  const std::vector<std::string> inputs = {
      job.Input("x", {{4, 1}, {0, 2, 10, 14}}, 4, WithSbp("S(0)")),
      job.Variable("weight", {{1}, {1}}), job.Variable("bias", {{1}, {0}}),
      job.Variable("mean", {{1}, {0}}, "frozen: true"),
      job.Variable("variance", {{1}, {0}}, "frozen: true")};
  job.Output(job.Op("batch_norm { eps: 0 momentum: 0.5 " + settings + " }", inputs,
                    "recompute: true", "y"));
  job.Train(job.Op("sum {}", {job.Op("tanh {}", {"y"})}), "steps: 1 sgd { lr: 1 } " + train);
  return job;
}

TEST(BatchNorm, SpansAMicroBatchOverAllRanks) {
  RunResult whole = RunJob(Normalised("", ""), 3).value();
  EXPECT_THAT(whole.weights["mean"].values, Near({3.25}));
  EXPECT_THAT(whole.weights["variance"].values, Near({131.0 / 6}));
  RunResult halves = RunJob(Normalised("", "micro_batches: 2"), 2).value();
  EXPECT_THAT(halves.outputs["y"].values, Near({-1, 1, -1, 1}));
  EXPECT_THAT(halves.weights["mean"].values, Near({6.25}));
  EXPECT_THAT(halves.weights["variance"].values, Near({4.5}));
}

TEST(BatchNorm, KeepsToEachRankOnRequest) {
  RunResult result = RunJob(Normalised("per_rank: true", ""), 2).value();
  EXPECT_THAT(result.outputs["y"].values, Near({-1, 1, -1, 1}));
  EXPECT_THAT(result.weights["mean"].values, Near({3.25}));
  EXPECT_THAT(result.weights["variance"].values, Near({2.5}));
  EXPECT_THAT(result.weights["bias"].values, Near({-4 / std::pow(std::cosh(1), 2)}));
}

TEST(Faults, StopAllRanksWithTheValueAndItsStep) {
  const auto failure = [](const std::string& input, double value) {
    TestJob job = Trained(Gpt());
    job.data[input].values[95] = value;  // The last of the second batch, which the last rank reads.
    return std::string(RunJob(job, 4, {.layout = "data=2,pipeline=2"}).status().message());
  };
  EXPECT_THAT(failure("labels", 4321),
              testing::ContainsRegex("step 2: .*'loss': takes labels from 0 to 23.*got 4321"));
  EXPECT_THAT(failure("ids", -7),
              testing::ContainsRegex("step 2: .*takes ids from 0 to 23, but got -7"));
  EXPECT_THAT(failure("ids", 1.5), testing::ContainsRegex("step 2: .*ids.npy.*1.5"));
}

TEST(FirstValues, AreRefusedWhenMissingOrAtOdds) {
  TestJob job = Trained(Gpt());
  job.weights["head"] = job.weights["tokens"];
  EXPECT_TRUE(RunJob(job, 1).ok());
  job.weights["head"].values.back() += 1;
  EXPECT_THAT(RunJob(job, 2, {.layout = "tensor=2"}).status().message(),
              HasSubstr("'tokens' and 'head' differ"));
  job.weights.erase("head");
  job.weights.erase("positions");
  EXPECT_THAT(RunJob(job, 2).status().message(), HasSubstr("'positions' has no init"));
}

// Stored runs depend on these numbers.
TEST(FirstValues, AreTheSameInEveryLayoutAndRelease) {
  for (const std::string sbp : {"B", "S(0)", "S(1)"}) {
    TestJob job;
    job.text = R"(seed: 5 variable { name: "w" shape: [2, 3] init { normal { std: 2 } } )" +
               WithSbp(sbp) + "}";
    EXPECT_THAT(RunJob(job, 3).value().weights["w"].values,
                Near({-0.176560, 0.960903, 1.707542, 1.917821, 0.456094, -3.870052}));
  }
}

TEST(Memory, IsCheckedBeforeItIsAllocated) {
  TestJob job;
  job.text = R"(variable { name: "w" shape: [4000000, 4000000] init { constant: 0 } })";
  const absl::Status status = RunJob(job, 2).status();
  EXPECT_TRUE(absl::IsInvalidArgument(status));
  EXPECT_THAT(status.message(), testing::ContainsRegex("does not fit.*116.4 TiB.*--zero=3"));
}

}  // namespace
}  // namespace troupe
