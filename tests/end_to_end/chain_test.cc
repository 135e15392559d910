// Chains that branch, compare and select: that they form, and that results hold.

#include "job/kinds/chain.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "job/plan/plan.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

using Formula = std::function<std::string(TestJob&, const std::string& x)>;

std::string Number(TestJob& job, double value) {
  return job.Op(absl::StrCat("constant { value: ", value, " }"), {});
}

// A formula between two products.
TestJob Between(const Formula& formula, const std::string& train = "") {
  std::mt19937 random(3);
  TestJob job;
  const std::string x = job.Op("matmul {}", {job.Input("x", Uniform({36, 8}, random), 12),
                                             job.Variable("first", Uniform({8, 24}, random))});
  const std::string y =
      job.Op("matmul {}", {formula(job, x), job.Variable("second", Uniform({24, 4}, random))});
  job.Op("mean {}", {y}, "", "loss");
  return Trained(job, train);
}

// Its branches meet only in the last op.
std::string Selecting(TestJob& job, const std::string& x) {
  const std::string zero = Number(job, 0);
  const std::string three = Number(job, 3);
  const std::string wave = job.Op("sin {}", {x});
  const std::string low = job.Op("less_equal {}", {wave, zero});
  const std::string cube = job.Op("pow {}", {job.Op("cos {}", {x}), three});
  const std::string root = job.Op("rsqrt {}", {job.Op("add {}", {wave, three})});
  return job.Op("where {}", {low, cube, root});
}

std::string NewFunctions(TestJob& job, const std::string& x) {
  const std::string soft = job.Op("softplus {}", {x});
  const std::string steps = job.Op("floor {}", {soft});
  const std::string product = job.Op("mul {}", {job.Op("erf {}", {x}), job.Op("log1p {}", {soft})});
  const std::string above = job.Op("cast { to: F32 }", {job.Op("greater {}", {steps, x})});
  return job.Op("add {}", {product, above});
}

// Too long for one chain, and with more results waiting than there are slots.
std::string Wide(TestJob& job, const std::string& x) {
  std::vector<std::string> terms = {x};
  for (int i = 0; i < 7; ++i) terms.push_back(job.Op("sin {}", {terms.back()}));
  std::string sum = x;
  for (const std::string& term : terms) {
    sum = job.Op("add {}", {job.Op("dropout { rate: 0.1 }", {sum}), term});
  }
  return sum;
}

size_t ChainsWith(const proto::Plan& plan, const std::vector<OpKind>& functions) {
  return Kernels(plan, ops::kChain,
                 [&](const Op& op) {
                   return std::ranges::all_of(functions, [&](OpKind function) {
                     return std::ranges::count(op.As<ops::Chain>().steps, function,
                                               &ChainStep::function) > 0;
                   });
                 })
      .size();
}

TEST(Chains, BranchCompareAndSelect) {
  const std::vector<OpKind> functions = {ops::kSin,  ops::kCos,   ops::kPow,  ops::kRsqrt,
                                         ops::kLess, ops::kEqual, ops::kWhere};
  for (const std::string precision : {"precision: F32", "precision: BF16"}) {
    const proto::Plan plan = PlanOf(Between(Selecting, precision));
    EXPECT_EQ(ChainsWith(plan, functions), 1) << precision;
  }
  const proto::Plan plan = PlanOf(Between(NewFunctions));
  EXPECT_EQ(ChainsWith(plan, {ops::kLess, ops::kIdentity, ops::kMul, ops::kAdd}), 1);
  EXPECT_EQ(Kernels(plan, ops::kCast).size(), 0);
}

TEST(Chains, ChangeNoBitInF32) {
  for (const Formula formula : {Selecting, NewFunctions, Wide}) {
    const TestJob job = Between(formula);
    const RunResult unfused = RunJob(job, 1, {.one_op_per_actor = true}).value();
    EXPECT_EQ(Difference(RunJob(job, 1).value(), unfused, 0), "");
    EXPECT_EQ(Difference(RunJob(Between(formula, "micro_batches: 2"), 3,
                                {.layout = "data=3", .recompute = true})
                             .value(),
                         unfused),
              "");
  }
}

// Its branches meet at 0, so rounding an element across 0 changes little.
std::string Leaky(TestJob& job, const std::string& x) {
  const std::string negative = job.Op("less {}", {x, Number(job, 0)});
  const std::string dip = job.Op("sub {}", {job.Op("cos {}", {x}), Number(job, 1)});
  return job.Op("where {}", {negative, job.Op("sin {}", {x}), dip});
}

TEST(Chains, SelectAmongBF16Tensors) {
  const TestJob job = Between(Leaky, "precision: BF16");
  const proto::Plan plan = PlanOf(job, 1, "", {.one_op_per_actor = true});
  for (const OpKind kind : {ops::kLess, ops::kSin, ops::kCos}) {
    EXPECT_EQ(PartOf(plan, Kernels(plan, kind).at(0).input(0)).dtype(), proto::BF16) << kind.name();
  }
  EXPECT_EQ(PartOf(plan, Kernels(plan, ops::kWhere).at(0).output(0)).dtype(), proto::BF16);
  EXPECT_NEAR(RunJob(job, 1).value().losses[0], RunJob(Between(Leaky), 1).value().losses[0], 0.02);
}

// Otherwise two kernels could disagree on which side of a bound an element is.
TEST(Chains, CompareWhatABF16TensorHolds) {
  const TestJob job = Between(
      [](TestJob& job, const std::string& x) {
        // Only rounding makes the two equal.
        const std::string near = job.Op("mul {}", {x, Number(job, 1.001)});
        return job.Op("where {}", {job.Op("equal {}", {near, x}), x, Number(job, 9)});
      },
      "precision: BF16");
  EXPECT_EQ(ChainsWith(PlanOf(job), {ops::kMul, ops::kEqual}), 1);
  EXPECT_EQ(RunJob(job, 1).value().losses[0],
            RunJob(job, 1, {.one_op_per_actor = true}).value().losses[0]);
}

TEST(Chains, AMaskOfTheLowestF32StaysFinite) {
  const TestJob job = Between(
      [](TestJob& job, const std::string& x) {
        const std::string always = job.Op("equal {}", {x, x});
        const std::string masked = job.Op("where {}", {always, Number(job, -3.4e38), x});
        return job.Op("sub {}", {masked, masked});
      },
      "precision: BF16");
  EXPECT_EQ(RunJob(job, 1, {.one_op_per_actor = true}).value().losses[0], 0);
}

TEST(Chains, AMaximumFindsItsRecomputedOperand) {
  const auto pooled = [](const std::string& more) {
    return Between(
        [=](TestJob& job, const std::string& x) {
          const std::string y = job.Op("tanh {}", {x}, more);
          return job.Op("mul {}", {x, job.Op("max { axes: 1 keep_dims: true }", {y})});
        },
        "precision: BF16");
  };
  EXPECT_EQ(
      Difference(RunJob(pooled("recompute: true"), 1).value(), RunJob(pooled(""), 1).value(), 0.01),
      "");
}

}  // namespace
}  // namespace troupe
