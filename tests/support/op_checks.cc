#include "tests/support/op_checks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace troupe {
namespace {

bool IsTrained(const OpCase& test, int operand) {
  return test.operands[operand].dtype == DType::kF32 &&
         std::ranges::count(test.frozen, operand) == 0;
}

// A partial sum is made as the sum of three rows that are split over the ranks, so that every rank
// holds a real share.
std::string AddOperand(TestJob& job, const TestTensor& value, bool trained, const std::string& sbp,
                       std::mt19937& random) {
  const std::string name = absl::StrCat("v", job.weights.size());
  if (sbp != "P") return job.Variable(name, value, WithSbp(sbp) + (trained ? "" : "frozen: true"));
  Shape shape = value.shape;
  shape.insert(shape.begin(), 3);
  TestTensor shares = Uniform(shape, random, -0.25, 0.25);
  const size_t count = value.values.size();
  for (size_t index = 0; index < count; ++index) {
    shares.values[index] =
        value.values[index] - shares.values[count + index] - shares.values[2 * count + index];
  }
  return job.Op("sum { axes: 0 }", {job.Variable(name, std::move(shares), WithSbp("S(0)"))},
                WithSbp("P"));
}

// A loss whose gradient differs from element to element, and the same in double precision.
std::string AddLoss(TestJob& job, const std::string& result) {
  const std::string real = job.Op("cast { to: F32 }", {result});
  const std::string scaled = job.Op("mul {}", {real, job.Op("constant { value: 0.25 }", {})});
  return job.Op("sum {}", {job.Op("tanh {}", {scaled})});
}
double LossOf(const TestTensor& result) {
  double loss = 0;
  for (const double value : result.values) loss += std::tanh(value / 4);
  return loss;
}

std::vector<std::vector<std::string>> Combinations(const OpCase& test, std::mt19937& random) {
  constexpr size_t kMost = 150;
  std::vector<std::vector<std::string>> all = {{}};
  for (int operand = 0; operand < test.operands.size(); ++operand) {
    std::vector<std::string> choices = {"B"};
    if (IsTrained(test, operand)) choices.emplace_back("P");
    for (size_t axis = 0; axis < test.operands[operand].shape.size(); ++axis) {
      choices.push_back(absl::StrCat("S(", axis, ")"));
    }
    for (const std::vector<std::string>& before : std::exchange(all, {})) {
      for (const std::string& choice : choices) {
        all.push_back(before);
        all.back().push_back(choice);
      }
    }
  }
  // A sample keeps those with one SBP throughout, which are what real jobs have.
  std::ranges::shuffle(all, random);
  std::ranges::stable_partition(all, [](const auto& sbps) {
    return sbps.empty() || std::ranges::count(sbps, sbps[0]) == sbps.size();
  });
  all.resize(std::min(all.size(), kMost));
  return all;
}

absl::StatusOr<RunResult> RunOnce(const OpCase& test) {
  TestJob job;
  std::mt19937 unused;
  std::vector<std::string> inputs;
  inputs.reserve(test.operands.size());
  for (int operand = 0; operand < test.operands.size(); ++operand) {
    inputs.push_back(
        AddOperand(job, test.operands[operand], IsTrained(test, operand), "B", unused));
  }
  job.Output(job.Op(test.kind, inputs, "", "result"));
  job.Train(AddLoss(job, "result"));
  return RunJob(job, 1);
}

}  // namespace

void CheckInEveryLayout(const OpCase& test) {
  SCOPED_TRACE(test.kind);
  std::mt19937 random(1);
  TestJob job;
  std::string loss = job.Op("constant {}", {});
  for (const std::vector<std::string>& sbps : Combinations(test, random)) {
    std::vector<std::string> inputs;
    std::string name = "result of";
    for (int operand = 0; operand < sbps.size(); ++operand) {
      inputs.push_back(
          AddOperand(job, test.operands[operand], IsTrained(test, operand), sbps[operand], random));
      name += " " + sbps[operand];
    }
    job.Output(job.Op(test.kind, inputs, "", name));
    loss = job.Op("add {}", {loss, AddLoss(job, name)});
  }
  job.Train(loss);
  const absl::StatusOr<RunResult> alone = RunJob(job, 1);
  const absl::StatusOr<RunResult> spread = RunJob(job, 3);
  ASSERT_TRUE(alone.ok()) << alone.status();
  ASSERT_TRUE(spread.ok()) << spread.status();
  EXPECT_EQ(Difference(*spread, *alone), "");
}

void CheckGradient(const OpCase& test) {
  SCOPED_TRACE(test.kind);
  constexpr double kStep = 1e-3;
  constexpr int kDirections = 2;
  std::mt19937 random(2);
  const absl::StatusOr<RunResult> base = RunOnce(test);
  ASSERT_TRUE(base.ok()) << base.status();
  for (int operand = 0; operand < test.operands.size(); ++operand) {
    const std::vector<double>& before = test.operands[operand].values;
    const std::vector<double>& after = base->weights.at(absl::StrCat("v", operand)).values;
    for (int trial = 0; trial < kDirections && IsTrained(test, operand); ++trial) {
      const std::vector<double> direction = Uniform(test.operands[operand].shape, random).values;
      double slope = 0;
      double squares = 0;
      OpCase above = test;
      OpCase below = test;
      for (size_t index = 0; index < before.size(); ++index) {
        const double term = (before[index] - after[index]) * direction[index];
        slope += term;
        squares += term * term;
        above.operands[operand].values[index] += kStep * direction[index];
        below.operands[operand].values[index] -= kStep * direction[index];
      }
      const absl::StatusOr<RunResult> high = RunOnce(above);
      const absl::StatusOr<RunResult> low = RunOnce(below);
      ASSERT_TRUE(high.ok() && low.ok());
      const double measured =
          (LossOf(high->outputs.at("result")) - LossOf(low->outputs.at("result"))) / (2 * kStep);
      EXPECT_NEAR(slope, measured, 5e-3 * std::sqrt(squares) + 2e-4) << "operand " << operand;
    }
  }
}

}  // namespace troupe
