// What holds for every kind of op, and ops of several outputs.

#include <algorithm>
#include <iterator>

#include "job/kinds/chain.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/layers.h"
#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "job/kinds/step.h"
#include "job/ops/registry.h"
#include "job/ops/serialize.h"
#include "tests/job/ops/fixture.h"

namespace troupe {
namespace {

std::vector<Op> Examples() {
  return {
      ops::kRelu,
      ops::kMatmul(
          {.transpose_b = true, .leading_axes = Shape(), .bias = {2}, .activation = ops::kRelu}),
      ops::kConstant({{DType::kI64, {2, 300}}, -0.5}),
      ops::kCopyBoxes({{{1, 0, {4}, {0}, {7}}, {}}, true}),
      ops::kChain({{{ops::kDropout, {FromInput(0)}, {0}}}, ops::Dropout{0.25, {.key = 9}}})};
}

TEST(Kinds, PrintTheirAttributesByName) {
  const std::vector<Op> examples = Examples();
  EXPECT_EQ(ToString(examples[0]), "relu");
  EXPECT_EQ(ToString(examples[1]),
            "matmul {transpose_b=true leading_axes=[] bias=#2 activation=relu}");
  EXPECT_EQ(ToString(examples[2]), "constant {type={dtype=I64 shape=[2, 300]} value=-0.5}");
}

TEST(Kinds, SurviveAPlan) {
  std::vector<Op> all = AllKinds();
  std::ranges::copy(Examples(), std::back_inserter(all));
  for (const Op& op : all) {
    const std::string bytes = EncodeAttributes(op);
    EXPECT_EQ(ToString(DecodeOp(op.name(), bytes)), ToString(op));
    EXPECT_FALSE(DecodeOp(op.name(), bytes + '\0')) << op.name();
    EXPECT_TRUE(bytes.empty() || !DecodeOp(op.name(), bytes.substr(0, bytes.size() - 1)))
        << op.name();
  }
  const Op dropout = ops::kDropout({0.1, {.key = ~uint64_t{1}}});
  const auto read = DecodeOp(dropout.name(), EncodeAttributes(dropout)).As<ops::Dropout>();
  EXPECT_EQ(read.rate, 0.1);
  EXPECT_EQ(read.random.key, ~uint64_t{1});
}

TEST(Kinds, AnEditLeavesCopiesAlone) {
  const Op original = ops::kLayerNorm({.eps = 1});
  Op copy = original;
  copy.Edit<ops::Norm>().eps = 2;
  EXPECT_EQ(original.As<ops::Norm>().eps, 1);
  EXPECT_EQ(copy.As<ops::Norm>().eps, 2);
  EXPECT_EQ(copy.If<ops::Matmul>(), nullptr);
}

TEST(Kinds, InferTheirTypes) {
  for (const Op& op : AllKinds()) {
    const bool needs_no_rule = op.Is(ops::kWhileLoop, ops::kCopyBoxes);
    EXPECT_EQ(DefinitionOf(op).infer == nullptr, needs_no_rule) << op.name();
  }
}

// The loss weighs the first and last parts, and ignores the middle one.
TestJob SplitJob(const std::string& split, const std::string& sbp = "B",
                 const std::string& train = "") {
  TestJob job;
  job.Variable("w", {{6}, {1, 2, 3, 4, 5, 6}});
  job.Input("x", {{4, 6}, std::vector<double>(24, 1)}, 4, WithSbp(sbp));
  job.Op("mul {}", {"x", "w"}, "", "h");
  job.text += absl::StrCat(R"(op { input: "h" output: ["a", "b", "c"] )", split, " }\n");
  job.Output("b");
  job.Train(job.Op("sub {}", {job.Op("sum {}", {"a"}), job.Op("mean {}", {"c"})}),
            "steps: 1 sgd { lr: 1 } " + train);
  return job;
}

TEST_F(OpTest, GradientsFlowThroughEachOutputOfASplit) {
  for (const std::string sbp : {"B", "S(0)", "S(1)"}) {
    for (const std::string train : {"", "micro_batches: 2"}) {
      RunResult result = Succeed(SplitJob("split { axis: -1 sizes: [1, 3, 2] }", sbp, train), 3);
      EXPECT_EQ(Difference(result.outputs["b"], {{4, 3}, {2, 3, 4, 2, 3, 4, 2, 3, 4, 2, 3, 4}}), "")
          << sbp << train;
      EXPECT_EQ(Difference(result.weights["w"], {{6}, {-3, 2, 3, 4, 5.5, 6.5}}), "")
          << sbp << train;
    }
  }
}

TEST_F(OpTest, SplitRefusals) {
  for (const auto& [split, words] :
       {std::pair("split { axis: 1 sizes: [1, 3, 3] }", "must add up to 6"),
        {"split { axis: 1 sizes: [-1, 3, 4] }", "must add up to 6"},
        {"split { axis: 1 sizes: [3, 3] }", "needs 2 outputs, but has 3"}}) {
    const std::string message(RunJob(SplitJob(split), 1).status().message());
    EXPECT_NE(message.find(words), std::string::npos) << message;
  }
  ExpectError("split { axis: 0 }", {Floats({2})}, "needs 1 to 4096 sizes, but has 0");
}

}  // namespace
}  // namespace troupe
