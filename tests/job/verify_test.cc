// The verifier accepts a sound graph, and names each way in which a pass could spoil it.

#include "job/passes/verify.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <string>

#include "job/graph/loop.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/products.h"
#include "job/kinds/reductions.h"
#include "job/kinds/step.h"
#include "job/ops/builder.h"

namespace troupe {
namespace {

using testing::HasSubstr;

// y = relu(x w), and then a loop that negates y, on two ranks that split the rows.
class VerifyTest : public testing::Test {
 protected:
  VerifyTest() {
    const Layout rows = Layout::Uniform(ranks_, Sbp::Split(0));
    const Layout whole = Layout::Uniform(ranks_, Sbp::Broadcast());
    Loop loop = {.states = 1, .max_iterations = 3};
    graph_.origins = loop.body.origins = loop.condition.origins = {{"the test", "test"}};

    Builder body(loop.body, {.placement = ranks_});
    const ValueId state = body.Placed(body.Emit(ops::kParameter({{DType::kF32, {4, 8}}})), rows);
    loop.body.outputs = {{"next", body.Placed(body.Emit(ops::kNeg, {state}), rows)}};
    Builder condition(loop.condition, {.placement = ranks_});
    loop.condition.outputs = {
        {"more", condition.Placed(condition.Constant({DType::kBool}, 0), whole)}};

    Builder builder(graph_, {.placement = ranks_});
    x_ = builder.Placed(builder.Emit(ops::kInput({{DType::kF32, {4, 6}}})), rows);
    w_ = builder.Placed(builder.Emit(ops::kVariable({{DType::kF32, {6, 8}}})), whole);
    product_ = builder.Placed(builder.Emit(ops::kMatmul({}), {x_, w_}), rows);
    const ValueId y = builder.Placed(builder.Emit(ops::kRelu, {product_}), rows);
    const ValueId last = builder.Placed(builder.EmitLoop(std::move(loop), {y}), rows);
    graph_.values[last + 1].layout = whole;
    // Each test then shows too that what the verifier remembers hides no change.
    EXPECT_EQ(Flaw(), "");
  }

  Node& matmul() { return graph_.nodes[2]; }
  Graph& body() {
    const auto loop = std::make_shared<Loop>(*graph_.nodes.back().loop);
    graph_.nodes.back().loop = loop;
    return loop->body;
  }
  std::string Flaw() { return std::string(Verify(graph_, "a pass", &verified_).message()); }

  Graph graph_;
  VerifiedNodes verified_;
  const Placement* ranks_ = graph_.Intern(Placement("both", {0, 1}, {2}));
  ValueId x_ = kNoValue;
  ValueId w_ = kNoValue;
  ValueId product_ = kNoValue;
};

TEST_F(VerifyTest, AcceptsBF16WhereTheKernelsDo) {
  graph_.values[product_].type.dtype = DType::kBF16;
  EXPECT_EQ(Flaw(), "");
}

TEST_F(VerifyTest, InfersEachTypeAgain) {
  graph_.values[product_].type.shape = {4, 7};
  EXPECT_EQ(Flaw(),
            "compiler bug after a pass: matmul for the test has F32 [4, 7] as output 0, but (F32 "
            "[4, 6], F32 [6, 8]) give F32 [4, 8]");
  graph_.values[product_].type = {DType::kI32, {4, 8}};
  EXPECT_THAT(Flaw(), HasSubstr("has I32 [4, 8] as output 0"));
}

TEST_F(VerifyTest, ChecksInputsAgainstAttributes) {
  matmul().op.Edit<ops::Matmul>().transpose_b = true;
  EXPECT_THAT(Flaw(), HasSubstr("matmul {transpose_b=true} for the test cannot take"));
}

TEST_F(VerifyTest, WantsEveryOperandNamed) {
  matmul().op.Edit<ops::Matmul>().bias = {2};
  EXPECT_THAT(Flaw(), HasSubstr("cannot take (F32 [4, 6], F32 [6, 8])"));
  matmul().op = ops::kMatmul({});
  matmul().inputs.push_back(w_);
  EXPECT_THAT(Flaw(), HasSubstr("cannot take (F32 [4, 6], F32 [6, 8], F32 [6, 8])"));
}

TEST_F(VerifyTest, KnowsWhichOperandsMayBeBF16) {
  graph_.values[product_].type.dtype = DType::kBF16;
  graph_.nodes[3].op = ops::kCumsum({.axis = 1});
  EXPECT_THAT(Flaw(), HasSubstr("cumsum {axis=1} for the test has no kernel from (BF16 [4, 8])"));
}

TEST_F(VerifyTest, ChecksSignatures) {
  graph_.values[w_].layout.sbp = {Sbp::Split(1)};
  EXPECT_THAT(Flaw(), HasSubstr("matmul for the test cannot run with its operands as"));
  // The product of a split depth is a partial sum, which may not pass through the ReLU.
  graph_.values[x_].layout.sbp = {Sbp::Split(1)};
  graph_.values[w_].layout.sbp = {Sbp::Split(0)};
  graph_.values[product_].layout.sbp = graph_.values[product_ + 1].layout.sbp = {Sbp::Partial()};
  EXPECT_THAT(Flaw(), HasSubstr("relu for the test cannot run with its operands as"));
}

TEST_F(VerifyTest, ChecksTheOrder) {
  std::swap(graph_.nodes[1], graph_.nodes[2]);
  EXPECT_THAT(Flaw(), HasSubstr("reads a value that is not defined yet"));
}

TEST_F(VerifyTest, LooksInsideLoops) {
  body().values[1].type.shape = {4};
  EXPECT_THAT(Flaw(), HasSubstr("has a block in which neg for the test has F32 [4] as output 0"));
}

TEST_F(VerifyTest, MatchesALoopsBlocksToItsOperands) {
  for (Value& value : body().values) value.layout.sbp = {Sbp::Split(1)};
  EXPECT_THAT(Flaw(), HasSubstr("has a parameter that differs from its input 0"));
}

}  // namespace
}  // namespace troupe
