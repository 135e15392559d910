// Sources, named sizes, and the ops and settings that steer the compiler.

#include <gmock/gmock.h>

#include <numeric>

#include "tests/job/ops/fixture.h"

namespace troupe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string ErrorOf(const TestJob& job) { return std::string(RunJob(job, 1).status().message()); }

TEST_F(OpTest, Literal) {
  ExpectResult(R"(literal { shape: 2 dtype: I32 data: "\001\001\0\0\377\377\377\377" })", {},
               {{2}, {257, -1}});
  ExpectError(R"(literal { shape: 2 data: "abc" })", {}, "takes 8 bytes of data, not 3");
  ExpectError(R"(literal { dtype: BOOL data: "\002" })", {}, "must be 0 or 1");
}

TEST_F(OpTest, UniformIsTheSameInEveryLayout) {
  const TestTensor drawn = ResultOf("uniform { shape: [50, 41] }", {});
  EXPECT_THAT(drawn.values, testing::Each(testing::AllOf(testing::Ge(0), testing::Lt(1))));
  EXPECT_NEAR(std::reduce(drawn.values.begin(), drawn.values.end()) / (50 * 41), 0.5, 0.03);
  for (const std::string sbp : {"S(0)", "S(1)", "P"}) {
    const TestJob job = JobOf("uniform { shape: [50, 41] }" + WithSbp(sbp), {});
    EXPECT_EQ(Succeed(job, 3).outputs["y"].values, drawn.values) << sbp;
  }
}

TestJob WithFormula(const std::string& formula) {
  TestJob job;
  job.Input("x", {{3, 5}, std::vector<double>(15)}, 3, R"(axis_names: ["batch", "time"])");
  job.Output(
      job.Op("constant {}", {}, R"(formula { field: "value" value: ")" + formula + "\" }", "y"));
  return job;
}

TEST_F(OpTest, FormulasComputeAsPythonDoes) {
  for (const auto& [formula, value] : {std::pair("batch * (time - 1)", 12),
                                       {"1 + 2 * time % 4", 3},
                                       {"-time // 2", -3},
                                       {"-time % batch", 1},
                                       {"min(batch, 2) - max(time, 7) - 1", -6},
                                       {"time <= 5", 1},
                                       {"time < 5", 0},
                                       {"batch != time", 1},
                                       {"batch == 3", 1},
                                       {"2 >= batch", 0}}) {
    EXPECT_THAT(Succeed(WithFormula(formula)).outputs["y"].values, ElementsAre(value)) << formula;
  }
  EXPECT_THAT(ErrorOf(WithFormula("tim")), HasSubstr("did you mean 'time'"));
  EXPECT_THAT(ErrorOf(WithFormula("time / 2")), HasSubstr("cannot read '/ 2'"));
  EXPECT_THAT(ErrorOf(WithFormula("(time")), HasSubstr("it ends too early"));
  EXPECT_THAT(ErrorOf(WithFormula("1 // (time - 5)")), HasSubstr("divides by 0"));
  EXPECT_THAT(ErrorOf(WithFormula("4611686018427387904 * time")), HasSubstr("64 bits"));
  EXPECT_THAT(ErrorOf(WithFormula(std::string(500, '('))), HasSubstr("nests more than"));
}

TEST_F(OpTest, NamedSizesMustAgreeAndMeetTheirConditions) {
  TestJob job = WithFormula("1");
  job.Output(
      job.Op("reshape {}", {"x"}, R"(formula { field: "shape" value: ["time", "batch"] })", "z"));
  EXPECT_THAT(Succeed(job).outputs["z"].shape, ElementsAre(5, 3));
  TestJob limited = job;
  limited.text += R"(size_condition: "time <= 4")";
  EXPECT_THAT(ErrorOf(limited), HasSubstr("needs time <= 4, but batch is 3 and time is 5"));
  TestJob misnamed = job;
  misnamed.Op("sum {}", {"x"}, R"(formula { field: "keep_dims" value: "1" })");
  EXPECT_THAT(ErrorOf(misnamed), HasSubstr("sum has no number 'keep_dims'"));
  job.Input("other", {{3, 2}, std::vector<double>(6)}, 3, R"(axis_names: ["", "time"])");
  EXPECT_THAT(ErrorOf(job), HasSubstr("'time', which is 5 elsewhere, but here 2"));
}

TEST_F(OpTest, IfTrainingFollowsTheJob) {
  const Operands operands = {{{1}, {3}}, {{1}, {4}}};
  ExpectResult("if_training {}", operands, {{1}, {4}});
  TestTensors trained = ResultAndGradients("if_training {}", operands);
  EXPECT_THAT(trained["y"].values, ElementsAre(3));
  EXPECT_THAT(trained["v1"].values, ElementsAre(0));
  ExpectError("if_training {}", {Floats({1}), Floats({2})}, "must have one dtype and shape");
}

// The forward pass is floor(h), and the backward pass that of -h^2 / 2.
TEST_F(OpTest, CustomGradientReplacesTheOpsOwn) {
  for (const std::string train : {"", "micro_batches: 2"}) {
    TestJob job;
    job.Variable("w", {{2}, {1.5, 2.5}});
    job.Input("x", {{4, 2}, std::vector<double>(8, 1)}, 4, WithSbp("S(0)"));
    const std::string h = job.Op("mul {}", {"x", "w"});
    const std::string y = job.Op("floor {}", {h});
    const std::string dy = job.Op("stop_gradient {}", {y});
    const std::string dh = job.Op("mul {}", {job.Op("neg {}", {dy}), h});
    job.Train(job.Op("mean {}", {job.Op("custom_gradient {}", {y, dy, h, dh})}),
              "steps: 1 sgd { lr: 2 } " + train);
    RunResult result = Succeed(job, 2);
    EXPECT_THAT(result.losses, ElementsAre(1.5));
    EXPECT_THAT(result.weights["w"].values, ElementsAre(3, 5));
  }
}

TEST_F(OpTest, TwoPassesTrainALossThatMixesSamples) {
  const TestTensor rows = Floats({12, 3});
  const TestTensor start = Floats({3, 4});
  const auto job_with = [&](const std::string& mixing, const std::string& train) {
    TestJob job;
    job.Input("x", rows, 6, WithSbp("S(0)"));
    const std::string h =
        job.Op("dropout { rate: 0.2 }", {job.Op("matmul {}", {"x", job.Variable("w", start)})});
    const std::string mixed = mixing == "pairs"
                                  ? job.Op("matmul { transpose_b: true }", {h, h})
                                  : job.Op("sub {}", {h, job.Op("mean { axes: 0 }", {h})});
    job.Train(job.Op("sqrt {}", {job.Op("mean {}", {job.Op("exp {}", {mixed})})}),
              "steps: 2 sgd { lr: 0.1 } " + train);
    return job;
  };
  for (const std::string mixing : {"pairs", "centred"}) {
    const RunResult wanted = Succeed(job_with(mixing, ""));
    const TestJob split = job_with(mixing, "micro_batches: 3 two_pass: true");
    EXPECT_EQ(Difference(Succeed(split, 2), wanted), "") << mixing;
    EXPECT_EQ(Difference(RunJob(split, 2, {.layout = "pipeline=2"}).value(), wanted), "") << mixing;
    EXPECT_THAT(ErrorOf(job_with(mixing, "micro_batches: 3")), HasSubstr("in 3 micro-batches"));
  }
}

}  // namespace
}  // namespace troupe
