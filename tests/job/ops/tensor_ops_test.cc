// Logic, functions, shapes and indexing.

#include <algorithm>
#include <cmath>

#include "tests/job/ops/fixture.h"

namespace troupe {
namespace {

constexpr DType kI32 = DType::kI32;
constexpr DType kI64 = DType::kI64;
constexpr DType kBool = DType::kBool;

TEST_F(OpTest, OnlyNotEqualIsTrueOfNan) {
  const Operands pairs = {{{5}, {1, 2, 3, NAN, NAN}}, {{5}, {2, 2, 2, 2, NAN}}};
  ExpectResult("less {}", pairs, {{5}, {1, 0, 0, 0, 0}});
  ExpectResult("less_equal {}", pairs, {{5}, {1, 1, 0, 0, 0}});
  ExpectResult("greater {}", pairs, {{5}, {0, 0, 1, 0, 0}});
  ExpectResult("greater_equal {}", pairs, {{5}, {0, 1, 1, 0, 0}});
  ExpectResult("equal {}", pairs, {{5}, {0, 1, 0, 0, 0}});
  ExpectResult("not_equal {}", pairs, {{5}, {1, 0, 1, 1, 1}});
}

TEST_F(OpTest, TruthTables) {
  const Operands pairs = {{{2, 1}, {0, 1}, kBool}, {{2}, {0, 1}, kBool}};
  ExpectResult("logical_and {}", pairs, {{2, 2}, {0, 0, 0, 1}});
  ExpectResult("logical_or {}", pairs, {{2, 2}, {0, 1, 1, 1}});
  ExpectResult("equal {}", pairs, {{2, 2}, {1, 0, 0, 1}});
  ExpectResult("not_equal {}", pairs, {{2, 2}, {0, 1, 1, 0}});
  ExpectResult("logical_not {}", {pairs[1]}, {{2}, {1, 0}});
  ExpectResult("where {}", {pairs[0], {{2}, {5, 6}, kI32}, {{}, {7}, kI32}},
               {{2, 2}, {7, 7, 5, 6}});
}

TEST_F(OpTest, LogicInEveryLayout) {
  for (const std::string name : {"less_equal", "greater", "greater_equal", "equal", "not_equal"}) {
    CheckInEveryLayout({name + " {}", {Floats({5, 1}), Floats({4})}});
    CheckInEveryLayout({name + " {}", {Ids({5, 2}, 3), Ids({2}, 3)}});
  }
  for (const std::string name : {"logical_and", "logical_or", "equal"}) {
    CheckInEveryLayout({name + " {}", {Flags({5, 1}), Flags({4})}});
  }
  CheckInEveryLayout({"logical_not {}", {Flags({5, 2})}});
  CheckLayoutsAndGradient("where {}", {Flags({5, 2}), Floats({4, 1, 2}), Floats({5, 1})});
}

TEST_F(OpTest, LogicRefusals) {
  ExpectError("greater {}", {Floats({2}), Ids({2}, 2)}, "must have one dtype");
  ExpectError("greater {}", {Flags({2}), Flags({2})}, "'v0' (BOOL [2]) must be a number");
  ExpectError("logical_or {}", {Floats({2}), Floats({2})}, "must be BOOL");
  ExpectError("logical_not {}", {Ids({2}, 2)}, "must be BOOL");
  ExpectError("where {}", {Floats({2}), Floats({2}), Floats({2})}, "must be BOOL");
  ExpectError("where {}", {Flags({3}), Floats({1}), Floats({2})}, "cannot broadcast [3] with [2]");
}

TEST_F(OpTest, Functions) {
  ExpectResult("pow {}", {{{2, 1}, {4, 9}}, {{2}, {0.5, 2}}}, {{2, 2}, {2, 16, 3, 81}});
  ExpectResult("rsqrt {}", {{{2}, {4, 0.25}}}, {{2}, {0.5, 2}});
  ExpectResult("sin {}", {{{2}, {0, 1}}}, {{2}, {0, std::sin(1)}});
  ExpectResult("cos {}", {{{2}, {0, 1}}}, {{2}, {1, std::cos(1)}});
  CheckLayoutsAndGradient("pow {}", {Uniform({5, 1}, random_, 0.5, 2), Floats({4})});
  CheckLayoutsAndGradient("rsqrt {}", {Uniform({5, 2}, random_, 0.5, 2)});
  CheckLayoutsAndGradient("sin {}", {Floats({5, 2})});
  CheckLayoutsAndGradient("cos {}", {Floats({5, 2})});
  ExpectError("pow {}", {Ids({2}, 2), Ids({2}, 2)}, "must be F32");
}

TEST_F(OpTest, PowHasFiniteGradientsAtZero) {
  TestTensors got = ResultAndGradients("pow {}", {{{3}, {0, 0, 0}}, {{3}, {0, 1, 2}}});
  EXPECT_EQ(got["v0"].values, std::vector<double>({0, 1, 0}));
  EXPECT_EQ(got["v1"].values, std::vector<double>({0, 0, 0}));
}

TEST_F(OpTest, StopGradientPassesOnlyValues) {
  TestJob job = JobOf("stop_gradient {}", {{{2}, {2, 3}}});
  job.Train(job.Op("sum {}", {job.Op("mul {}", {"y", "v0"})}));
  EXPECT_EQ(Succeed(job).weights["v0"].values, std::vector<double>({0, 0}));
  CheckInEveryLayout({"stop_gradient {}", {Floats({5, 2})}});
}

TEST_F(OpTest, Arange) {
  ExpectResult("arange { stop: 1 step: 0.4 }", {}, {{3}, {0, 0.4, 0.8}});
  ExpectResult("arange { start: 2 stop: 2 }", {}, {{0}, {}});
  for (const std::string sbp : {"B", "S(0)", "P"}) {
    const TestJob job =
        JobOf("arange { start: 5 stop: -3 step: -2 dtype: I32 }" + WithSbp(sbp), {});
    EXPECT_EQ(Succeed(job, 3).outputs["y"].values, std::vector<double>({5, 3, 1, -1})) << sbp;
  }
  ExpectError("arange { stop: 3 step: 0 }", {}, "cannot count from 0 to 3 in steps of 0");
  ExpectError("arange { stop: -3 }", {}, "cannot count");
  ExpectError("arange { stop: 1e300 }", {}, "cannot count");
  ExpectError("arange { stop: 1e15 }", {}, "more than 2^48 elements");
  ExpectError("arange { stop: 3 step: 0.5 dtype: I64 }", {}, "0.5 is not an I64 value");
  ExpectError("arange { stop: 4e9 step: 1e9 dtype: I32 }", {}, "is not an I32 value");
  ExpectError("arange { stop: 2 dtype: BOOL }", {}, "not BOOL");
}

TEST_F(OpTest, Expand) {
  ExpectResult("expand { shape: [1, -1, 2] }", {{{2, 1}, {3, 4}}}, {{1, 2, 2}, {3, 3, 4, 4}});
  CheckLayoutsAndGradient("expand { shape: [2, -1, 4] }", {Floats({5, 1})});
  CheckInEveryLayout({"expand { shape: [5, 4] }", {Flags({5, 1})}});
  ExpectError("expand { shape: [4] }", {Floats({2})}, "cannot expand [2] to [4]");
  ExpectError("expand { shape: [-1, 2] }", {Floats({2})}, "a new axis has no size");
  ExpectError("expand { shape: [2] }", {Floats({1, 2})}, "fewer axes");
  ExpectError("expand { shape: [-2] }", {Floats({1})}, "negative size");
}

TEST_F(OpTest, Pad) {
  ExpectResult("pad { axis: 0 before: 1 after: 2 }", {{{1}, {3}}}, {{4}, {0, 3, 0, 0}});
  ExpectResult("pad { axis: -1 after: 1 value: -7 }", {{{2, 1}, {3, 4}, kI64}},
               {{2, 2}, {3, -7, 4, -7}});
  CheckLayoutsAndGradient("pad { axis: 1 before: 2 after: 1 }", {Floats({5, 2})});
  CheckLayoutsAndGradient("pad { axis: 0 before: 2 after: 1 value: 1.5 }", {Floats({5, 2})});
  ExpectError("pad { after: 1 }", {Floats({2})}, "needs an axis");
  ExpectError("pad { axis: 0 before: -1 }", {Floats({2})}, "not -1 and 0");
  ExpectError("pad { axis: 0 after: 9223372036854775807 }", {Floats({2})}, "more than 2^48");
  ExpectError("pad { axis: 0 value: 0.5 }", {Ids({2}, 2)}, "0.5 is not an I64 value");
}

TEST_F(OpTest, Cumsum) {
  ExpectResult("cumsum { axis: 0 }", {{{2, 2}, {1, 2, 3, 4}, kI32}}, {{2, 2}, {1, 2, 4, 6}});
  CheckLayoutsAndGradient("cumsum { axis: -2 }", {Floats({2, 5, 4})});
  ExpectError("cumsum { axis: 0 }", {Flags({2})}, "must be a number");
}

TEST_F(OpTest, Gather) {
  const TestTensor x = {{2, 3}, {1, 2, 3, 4, 5, 6}};
  ExpectResult("gather { axis: 1 }", {x, {{2, 2}, {2, 2, 0, 1}, kI32}}, {{2, 2}, {3, 3, 4, 5}});
  ExpectResult("gather { axis: 0 }", {x, {{1, 2}, {1, 0}, kI64}}, {{1, 2}, {4, 2}});
  CheckLayoutsAndGradient("gather { axis: 1 }", {Floats({5, 3, 2}), Ids({5, 7, 2}, 3)});
  CheckLayoutsAndGradient("gather { axis: -1 }", {Floats({5, 4}), Ids({2, 2}, 4)});
  ExpectError("gather { axis: 1 }", {x, Ids({3, 1}, 2)}, "the indices are larger on axis 0");
  ExpectError("gather { axis: 1 }", {x, Ids({2}, 2)}, "equally many axes");
  ExpectError("gather { axis: 0 }", {Floats({0}), Ids({2}, 1)}, "axis 0 is empty");
  ExpectError("gather { axis: 1 }", {x, {{1, 1}, {3}, kI64}}, "takes indices from 0 to 2");
}

TEST_F(OpTest, DynamicSlice) {
  const TestTensor x = {{4}, {1, 2, 3, 4}};
  const TestTensor two = {{1}, {2}, kI64};
  ExpectResult("dynamic_slice { axis: 0 size: 2 }", {x, two}, {{2}, {3, 4}});
  CheckLayoutsAndGradient("dynamic_slice { axis: 1 size: 2 }", {Floats({4, 5, 2}), two});
  ExpectError("dynamic_slice { axis: 0 }", {x, two}, "needs a size");
  ExpectError("dynamic_slice { axis: 0 size: 5 }", {x, two}, "cannot take 5 along axis 0 of [4]");
  ExpectError("dynamic_slice { axis: 0 size: 1 }", {x, Ids({2}, 2)}, "must be one element");
  ExpectError("dynamic_slice { axis: 0 size: 3 }", {x, two}, "takes a start from 0 to 1");
}

TEST_F(OpTest, DynamicUpdate) {
  const std::string kind = "dynamic_update { axis: -1 }";
  const TestTensor x = {{4}, {1, 2, 3, 4}};
  const TestTensor one = {{}, {1}, kI32};
  ExpectResult(kind, {x, {{2}, {8, 9}}, one}, {{4}, {1, 8, 9, 4}});
  CheckLayoutsAndGradient(kind, {Floats({4, 5}), Floats({4, 2}), {{1, 1}, {3}, kI64}});
  ExpectError(kind, {x, Floats({5}), one}, "cannot write 'v1' (F32 [5]) into 'v0' (F32 [4])");
  ExpectError(kind, {x, Ids({2}, 2), one}, "cannot write");
  ExpectError(kind, {x, Floats({4}), one}, "takes a start from 0 to 0");
}

TEST_F(OpTest, Argmax) {
  const TestTensor x = {{2, 3}, {1, 7, 7, 9, 2, NAN}};
  ExpectResult("argmax { axis: -1 }", {x}, {{2}, {1, 2}});
  ExpectResult("argmax { axis: 0 keep_dims: true }", {x}, {{1, 3}, {1, 0, 1}});
  CheckInEveryLayout({"argmax { axis: 1 }", {Floats({2, 5, 4})}});
  ExpectError("argmax {}", {x}, "needs an axis");
  ExpectError("argmax { axis: 1 }", {Floats({2, 0})}, "is empty");
}

TEST_F(OpTest, SampleFollowsTheSoftmaxOfTheLargest) {
  constexpr int kDraws = 4000;
  TestTensor logits = {{kDraws, 3}};
  for (int row = 0; row < kDraws; ++row) logits.values.insert(logits.values.end(), {1, 0, 2});
  const auto share = [&](const std::string& kind, double choice) {
    return static_cast<double>(std::ranges::count(ResultOf(kind, {logits}).values, choice)) /
           kDraws;
  };
  EXPECT_NEAR(share("sample {}", 2), 1 / (1 + std::exp(-1) + std::exp(-2)), 0.03);
  EXPECT_NEAR(share("sample { top_k: 9 }", 1), 1 / (1 + std::exp(1) + std::exp(2)), 0.03);
  EXPECT_NEAR(share("sample { temperature: 2 top_k: 2 }", 2), 1 / (1 + std::exp(-0.5)), 0.03);
  EXPECT_EQ(share("sample { top_k: 2 }", 1), 0);
  EXPECT_EQ(share("sample { temperature: 0 }", 2), 1);
  CheckInEveryLayout({"sample { top_k: 3 }", {Floats({5, 2, 7})}});
  ExpectError("sample { temperature: -1 }", {logits}, "temperature must be 0 or more, not -1");
  ExpectError("sample { top_k: -1 }", {logits}, "top_k must be 0 or more");
}

}  // namespace
}  // namespace troupe
