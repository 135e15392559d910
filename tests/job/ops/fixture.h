#pragma once

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "tests/support/op_checks.h"
#include "tests/support/test_job.h"

namespace troupe {

// Runs one op, whose operands are named v0, v1 and so on.
class OpTest : public testing::Test {
 protected:
  using Operands = std::vector<TestTensor>;

  TestTensor Floats(const Shape& shape) { return Uniform(shape, random_); }
  TestTensor Ids(const Shape& shape, int64_t limit) { return RandomIds(shape, random_, limit); }
  TestTensor Flags(const Shape& shape) { return {shape, Ids(shape, 2).values, DType::kBool}; }

  static TestJob JobOf(const std::string& kind, const Operands& operands) {
    TestJob job;
    std::vector<std::string> inputs;
    inputs.reserve(operands.size());
    for (const TestTensor& operand : operands) {
      inputs.push_back(job.Variable(absl::StrCat("v", inputs.size()), operand));
    }
    job.Output(job.Op(kind, inputs, "", "y"));
    return job;
  }

  static RunResult Succeed(const TestJob& job, int ranks = 1) {
    const absl::StatusOr<RunResult> result = RunJob(job, ranks);
    EXPECT_TRUE(result.ok()) << result.status();
    return result.value_or(RunResult());
  }

  static TestTensor ResultOf(const std::string& kind, const Operands& operands) {
    return Succeed(JobOf(kind, operands)).outputs["y"];
  }

  // The result as "y", and for each operand the gradient of the sum of `weights` times the result.
  static TestTensors ResultAndGradients(const std::string& kind, const Operands& operands,
                                        const TestTensor& weights = {{}, {1}}) {
    TestJob job = JobOf(kind, operands);
    job.Train(job.Op("sum {}", {job.Op("mul {}", {"y", job.Variable("weights", weights)})}));
    RunResult result = Succeed(job);
    for (auto& [name, after] : result.weights) {
      for (size_t index = 0; index < after.values.size(); ++index) {
        after.values[index] = job.weights[name].values[index] - after.values[index];
      }
    }
    result.weights.merge(result.outputs);
    return result.weights;
  }

  static void ExpectResult(const std::string& kind, const Operands& operands,
                           const TestTensor& wanted) {
    EXPECT_EQ(Difference(ResultOf(kind, operands), wanted, 1e-5), "") << kind;
  }

  // Whether the compiler refuses the op or its kernel faults.
  static void ExpectError(const std::string& kind, const Operands& operands,
                          const std::string& words) {
    const std::string message(RunJob(JobOf(kind, operands), 1).status().message());
    EXPECT_NE(message.find(words), std::string::npos) << kind << " gave: " << message;
  }

  static void CheckLayoutsAndGradient(const std::string& kind, const Operands& operands) {
    CheckInEveryLayout({kind, operands});
    CheckGradient({kind, operands});
  }

  std::mt19937 random_{7};
};

}  // namespace troupe
