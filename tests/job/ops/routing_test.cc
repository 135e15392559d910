// Sorting, scattering, experts, and what shapes attention's scores.

#include <cmath>

#include "tests/job/ops/fixture.h"

namespace troupe {
namespace {

constexpr DType kI32 = DType::kI32;
constexpr DType kI64 = DType::kI64;

TEST_F(OpTest, ArgsortBreaksTiesByPosition) {
  const TestTensor x = {{5}, {2, 7, 2, NAN, 7}};
  ExpectResult("argsort {}", {x}, {{5}, {0, 2, 1, 4, 3}});
  ExpectResult("argsort { descending: true count: 4 }", {x}, {{4}, {3, 1, 4, 0}});
  CheckInEveryLayout({"argsort { descending: true count: 2 }", {Ids({5, 7}, 3)}});
  ExpectError("argsort { count: 6 }", {x}, "cannot take 6 along the last axis");
}

TEST_F(OpTest, Scatter) {
  const Operands operands = {{{3}, {1, 2, 4}}, {{3}, {2, 0, 2}, kI32}};
  ExpectResult("scatter { axis: 0 size: 4 }", operands, {{4}, {2, 0, 4, 0}});
  ExpectResult("scatter { axis: 0 size: 4 add: true }", operands, {{4}, {2, 0, 5, 0}});
  EXPECT_EQ(
      ResultAndGradients("scatter { axis: 0 size: 3 }", operands, {{3}, {5, 6, 7}})["v0"].values,
      std::vector<double>({7, 5, 7}));
  CheckInEveryLayout({"scatter { axis: 1 size: 3 }", {Floats({5, 4}), Ids({5, 4}, 3)}});
  CheckLayoutsAndGradient("scatter { axis: 1 size: 3 add: true }",
                          {Floats({5, 4}), Ids({5, 4}, 3)});
  ExpectError("scatter { axis: 0 size: 2 }", operands, "indices from 0 to 1");
  ExpectError("scatter { axis: 0 }", operands, "needs a size");
  ExpectError("scatter { axis: 0 size: 2 }", {Floats({2}), Ids({3}, 2)},
              "an index for each element");
}

TEST_F(OpTest, FloorDivideRoundsDown) {
  ExpectResult("floor_divide {}", {{{2, 1}, {7, -7}, kI64}, {{2}, {2, -2}, kI64}},
               {{2, 2}, {3, -4, -4, 3}});
  CheckInEveryLayout({"floor_divide {}", {Ids({5, 2}, 50), {{2}, {3, -7}, Ids({1}, 1).dtype}}});
  ExpectError("floor_divide {}", {{{1}, {7}, kI32}, {{1}, {0}, kI32}}, "divisors other than 0");
  ExpectError("floor_divide {}", {Floats({2}), Floats({2})}, "must be I32 or I64");
}

TEST_F(OpTest, RoutedMatmul) {
  ExpectResult("routed_matmul {}",
               {{{2, 2}, {1, 2, 3, 4}}, {{2, 2, 1}, {1, 1, 10, 100}}, {{2}, {1, 0}, kI32}},
               {{2, 1}, {210, 7}});
  CheckLayoutsAndGradient("routed_matmul {}",
                          {Floats({5, 2, 4}), Floats({4, 4, 2}), Ids({5, 2}, 4)});
  CheckLayoutsAndGradient("routed_matmul { transpose_b: true }",
                          {Floats({7, 4}), Floats({5, 2, 4}), Ids({7}, 5)});
  ExpectError("routed_matmul {}", {Floats({1, 2}), Floats({2, 2, 1}), {{1}, {2}, kI32}},
              "ids from 0 to 1");
  ExpectError("routed_matmul {}", {Floats({1, 3}), Floats({2, 2, 1}), Ids({1}, 2)},
              "[experts, depth, columns]");
}

TEST_F(OpTest, ConvTranspose2d) {
  ExpectResult("conv_transpose2d { stride: [1, 2] output_padding: [0, 1] }",
               {{{1, 1, 1, 2}, {1, 10}}, {{1, 1, 1, 3}, {1, 2, 3}}},
               {{1, 1, 1, 6}, {1, 2, 13, 20, 30, 0}});
  CheckLayoutsAndGradient("conv_transpose2d { stride: [2, 1] padding: [1, 0] dilation: [1, 2] }",
                          {Floats({4, 3, 3, 2}), Floats({3, 2, 3, 2})});
  CheckLayoutsAndGradient("conv_transpose2d { groups: 2 }",
                          {Floats({2, 4, 2, 2}), Floats({4, 3, 2, 1})});
  ExpectError("conv_transpose2d { padding: [1, 1] }", {Floats({1, 1, 1, 1}), Floats({1, 1, 1, 1})},
              "leaves nothing");
}

// With q at 0, each query gives the mean of the values that it sees.
TEST_F(OpTest, AttentionSeesItsWindow) {
  const TestTensor zeros = {{1, 1, 4, 1}, {0, 0, 0, 0}};
  const TestTensor v = {{1, 1, 4, 1}, {1, 2, 4, 9}};
  ExpectResult("attention { causal: true window_left: 1 }", {zeros, v, v},
               {v.shape, {1, 1.5, 3, 6.5}});
  ExpectResult("attention { window_left: 0 window_right: 1 }", {zeros, v, v},
               {v.shape, {1.5, 3, 6.5, 9}});
  ExpectResult("attention { causal: true sinks: true }", {zeros, v, v, {{1}, {0}}},
               {v.shape, {0.5, 1, 1.75, 3.2}});
  const TestTensor padding = {{1, 4}, {0, 1, 1, 1}, DType::kBool};
  ExpectResult("attention { causal: true key_mask: true blind: FILLED }", {zeros, v, v, padding},
               {v.shape, {4, 2, 3, 5}});
  ExpectError("attention { window_left: -1 }", {v, v, v}, "must be 0 or more");
  ExpectError("attention { soft_cap: -1 }", {v, v, v}, "soft_cap must be above 0");
  ExpectError("attention { bias: true }", {v, v, v, Floats({4, 4})}, "must be F32 [1, 1, 4, 4]");
  ExpectError("attention { sinks: true }", {v, v, v, Floats({2})}, "must be F32 [1]");
}

TEST_F(OpTest, AttentionWithABiasACapAndSinks) {
  const TestTensor q = Floats({2, 4, 5, 3});
  const TestTensor k = Floats({2, 2, 5, 3});
  for (const Shape& bias : {Shape{1, 4, 5, 5}, Shape{2, 1, 1, 5}}) {
    CheckLayoutsAndGradient("attention { bias: true sinks: true soft_cap: 0.7 window_left: 2 }",
                            {q, k, Floats({2, 2, 5, 2}), Floats(bias), Floats({4})});
  }
}

}  // namespace
}  // namespace troupe
