// The cases check results. These tests check that the preparation also finds the cheap way to them,
// and pin the random numbers that a resumed run depends on.

#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/products.h"
#include "runtime/device/random.h"
#include "runtime/kernels/broadcast.h"
#include "runtime/kernels/dropout_mask.h"
#include "runtime/kernels/matmul_plan.h"
#include "runtime/kernels/reduction.h"

namespace troupe {
namespace {

using ::testing::ElementsAre;

Operand Whole(const Shape& shape) { return {DType::kF32, shape, Shape(shape.size(), 0), shape}; }

MatmulPlan Plan(const Shape& a, const Shape& b, const Shape& y,
                const ops::Matmul& attributes = {}) {
  return PlanMatmul({ops::kMatmul(attributes), {Whole(a), Whole(b)}, {Whole(y)}});
}

TEST(MatmulPlan, ALinearLayerIsOneTallProduct) {
  const MatmulPlan plan = Plan({6, 64, 128}, {512, 128}, {6, 64, 512}, {.transpose_b = true});
  EXPECT_EQ(plan.calls.size(), 1);
  EXPECT_EQ(plan.gemm, (Gemm{.m = 384, .n = 512, .k = 128, .transpose_b = true}));
}

TEST(MatmulPlan, AWeightGradientIsOneDeepProduct) {
  const MatmulPlan plan = Plan({6, 64, 512}, {6, 64, 128}, {512, 128}, {.transpose_a = true});
  EXPECT_EQ(plan.calls.size(), 1);
  EXPECT_EQ(plan.gemm, (Gemm{.m = 512, .n = 128, .k = 384, .transpose_a = true}));
}

TEST(MatmulPlan, MatchingLeadingAxesAreOneBatch) {
  const MatmulPlan plan = Plan({2, 3, 5, 7}, {2, 3, 7, 4}, {2, 3, 5, 4});
  EXPECT_EQ(plan.calls.size(), 1);
  EXPECT_EQ(plan.gemm.batch, 6);
}

TEST(MatmulPlan, ASummedAxisThatCannotFoldAccumulates) {
  const MatmulPlan plan = Plan({2, 3, 5, 7}, {2, 3, 7, 4}, {3, 5, 4});
  EXPECT_EQ(plan.gemm.batch, 3);
  ASSERT_EQ(plan.calls.size(), 2);
  EXPECT_FALSE(plan.calls[0].accumulate);
  EXPECT_TRUE(plan.calls[1].accumulate);
}

TEST(BroadcastLoop, ABiasIsTwoAxes) {
  const StridedLoop<2> loop =
      BroadcastLoop({ops::kAdd, {Whole({6, 1, 64, 128}), Whole({128})}, {Whole({6, 1, 64, 128})}});
  EXPECT_EQ(loop.axes, 2);
  EXPECT_EQ(loop.inner_size(), 128);
  EXPECT_THAT(loop.At(300).of, ElementsAre(300, 44));
}

TEST(Reduction, ABiasGradientIsASumOfColumns) {
  const Reduction reduction = PlanReduction({6, 64, 128}, {0, 1});
  EXPECT_FALSE(reduction.ReducesInnermost());
  EXPECT_EQ(reduction.reduced.axes, 1);
  EXPECT_EQ(reduction.reduced.count, 384);
}

// The known-answer vectors that Philox's authors publish with Random123.
TEST(Philox, GivesThePublishedAnswers) {
  EXPECT_THAT(Philox(0, 0, 0).word, ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  EXPECT_THAT(Philox(~0ULL, ~0ULL, ~0ULL).word,
              ElementsAre(0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd));
  EXPECT_THAT(Philox(0x299f31d0a4093822, 0x85a308d3243f6a88, 0x0370734413198a2e).word,
              ElementsAre(0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1));
}

TEST(DropoutMask, NeverChanges) {
  const Operand shard = {DType::kF32, {2, 16}, {1, 5}, {3, 30}};
  const DropoutMask mask =
      PlanDropoutMask(shard, 0.4, {.key = 1234, .micro_batches = 2, .micro_batch_axis = 0});
  std::string kept;
  for (int64_t i = 0; i < 32; ++i) kept += mask.Keeps(mask.LogicalIndex(i, 1), 7) ? '1' : '0';
  EXPECT_EQ(kept, "00011000000000110111111101001111");
}

}  // namespace
}  // namespace troupe
