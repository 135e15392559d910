// Attention's masks, rotary embeddings, losses and images; and the page that lists every op.

#include <cmath>

#include "job/ops/reference/reference.h"
#include "tests/job/ops/fixture.h"

namespace troupe {
namespace {

constexpr DType kI64 = DType::kI64;

TEST_F(OpTest, AttentionAveragesTheKeysThatItsMasksLeave) {
  const TestTensor zeros = {{1, 1, 4, 1}, {0, 0, 0, 0}};
  const TestTensor v = {zeros.shape, {2, 4, 8, 16}};
  const TestTensor mask = {{1, 4}, {1, 1, 0, 1}, DType::kBool};
  const TestTensor segments = {{1, 4}, {5, 5, 1, 1}, kI64};
  const double all = 22.0 / 3;
  ExpectResult("attention { key_mask: true }", {zeros, zeros, v, mask},
               {v.shape, {all, all, all, all}});
  ExpectResult("attention { segment_ids: true }", {zeros, zeros, v, segments},
               {v.shape, {3, 3, 12, 12}});
  ExpectResult("attention { causal: true key_mask: true segment_ids: true }",
               {zeros, zeros, v, mask, segments}, {v.shape, {2, 3, 0, 16}});
}

TEST_F(OpTest, MaskedAttentionInEveryLayout) {
  CheckLayoutsAndGradient("attention { causal: true key_mask: true segment_ids: true }",
                          {Floats({2, 4, 5, 3}), Floats({2, 2, 5, 3}), Floats({2, 2, 5, 2}),
                           Flags({2, 5}), Ids({2, 5}, 2)});
  CheckGradient(
      {"attention { key_mask: true }",
       {Floats({2, 2, 1, 3}), Floats({2, 2, 5, 3}), Floats({2, 2, 5, 3}), Flags({2, 5})}});
}

TEST_F(OpTest, AttentionMaskRefusals) {
  const TestTensor q = Floats({2, 1, 3, 2});
  const TestTensor k = Floats({2, 1, 4, 2});
  ExpectError("attention {}", {q, k, k, Flags({2, 4})}, "takes q, k, v, but has 4 inputs");
  ExpectError("attention { key_mask: true }", {q, k, k}, "takes q, k, v, a key mask, but has 3");
  ExpectError("attention { key_mask: true }", {q, k, k, Floats({2, 4})}, "must be BOOL");
  ExpectError("attention { key_mask: true }", {q, k, k, Flags({2, 3})}, "which is [2, 4]");
  ExpectError("attention { segment_ids: true }", {q, k, k, Ids({2, 4}, 2)}, "not 3 and 4");
}

TEST_F(OpTest, Rotary) {
  const TestTensor x = {{1, 1, 1, 4}, {1, 0, 0, 1}};
  const TestTensor two = {{1}, {2}, kI64};
  ExpectResult("rotary {}", {x, two},
               {x.shape, {std::cos(2), -std::sin(0.02), std::sin(2), std::cos(0.02)}});
  ExpectResult("rotary { base: 4 interleaved: true }", {x, two},
               {x.shape, {std::cos(2), std::sin(2), -std::sin(1), std::cos(1)}});
  CheckLayoutsAndGradient("rotary {}", {Floats({2, 4, 5, 4}), Ids({5}, 9)});
  CheckLayoutsAndGradient("rotary { interleaved: true }", {Floats({4, 2, 5, 6}), Ids({4, 5}, 9)});
  ExpectError("rotary {}", {Floats({1, 1, 1, 3}), two}, "with an even width");
  ExpectError("rotary {}", {Floats({2, 1, 3, 2}), two}, "must have shape [3] or [2, 3]");
  ExpectError("rotary { base: 0 }", {x, two}, "base must be above 0");
}

TEST_F(OpTest, ThePaddingRowGetsNoGradient) {
  const Operands operands = {{{3, 1}, {4, 5, 6}}, {{4}, {0, 2, 2, 0}, kI64}};
  TestTensors got = ResultAndGradients("embedding { padding_index: 0 }", operands);
  EXPECT_EQ(got["y"].values, std::vector<double>({4, 6, 6, 4}));
  EXPECT_EQ(got["v0"].values, std::vector<double>({0, 0, 2}));
  EXPECT_EQ(ResultAndGradients("embedding { padding_index: -1 }", operands)["v0"].values,
            std::vector<double>({2, 0, 0}));
  CheckInEveryLayout({"embedding { padding_index: 3 }", {Floats({5, 2}), Ids({4, 5}, 5)}});
  ExpectError("embedding { padding_index: 3 }", operands, "padding_index 3 is not a row");
}

TEST_F(OpTest, CrossEntropyWithSmoothingAndPerToken) {
  // The probabilities are 1/4 and 3/4.
  const Operands operands = {{{2, 2}, {0, std::log(3), 0, 0}}, {{2}, {0, -100}, kI64}};
  const double smoothed = -0.9 * std::log(0.25) - 0.1 * std::log(0.75);
  ExpectResult("cross_entropy { per_token: true }", operands, {{2}, {std::log(4), 0}});
  ExpectResult("cross_entropy { label_smoothing: 0.2 }", operands, {{}, {smoothed}});
  for (const std::string settings :
       {"per_token: true", "label_smoothing: 0.3", "per_token: true label_smoothing: 1"}) {
    CheckLayoutsAndGradient("cross_entropy { ignore_index: 1 " + settings + " }",
                            {Floats({2, 4, 5}), Ids({2, 4}, 5)});
  }
  ExpectError("cross_entropy { label_smoothing: 2 }", operands, "from 0 to 1, not 2");
  ExpectError("cross_entropy { per_token: true ignore_index: 5 }", operands, "labels from 0 to 1");
}

TEST_F(OpTest, MeanSquaredError) {
  ExpectResult("mean_squared_error {}", {{{2}, {1, 5}}, {{2}, {2, 2}}}, {{}, {5}});
  CheckLayoutsAndGradient("mean_squared_error {}", {Floats({5, 2}), Floats({5, 2})});
  ExpectError("mean_squared_error {}", {Floats({2, 1}), Floats({2})}, "must have one shape");
}

TEST_F(OpTest, Convolution) {
  const TestTensor image = {{1, 1, 3, 3}, {1, 2, 3, 4, 5, 6, 7, 8, 9}};
  const TestTensor weight = {{1, 1, 2, 2}, {1, 0, 0, 10}};
  ExpectResult("conv2d {}", {image, weight}, {{1, 1, 2, 2}, {51, 62, 84, 95}});
  ExpectResult("conv2d { dilation: [2, 1] }", {image, weight}, {{1, 1, 1, 2}, {81, 92}});
  ExpectResult("conv2d { stride: [2, 3] padding: [1, 0] }", {image, weight},
               {{1, 1, 2, 1}, {20, 84}});
  ExpectResult("conv2d { groups: 2 }", {{{1, 2, 1, 1}, {1, 10}}, {{4, 1, 1, 1}, {1, 2, 3, 4}}},
               {{1, 4, 1, 1}, {1, 2, 30, 40}});
  CheckLayoutsAndGradient("conv2d { stride: [2, 1] padding: [1, 0] dilation: [1, 2] }",
                          {Floats({2, 2, 5, 4}), Floats({5, 2, 3, 2})});
}

TEST_F(OpTest, GroupsAreNeverCut) {
  CheckLayoutsAndGradient("conv2d { groups: 5 }", {Floats({2, 5, 3, 3}), Floats({5, 1, 2, 2})});
  CheckLayoutsAndGradient("conv2d { groups: 4 }", {Floats({2, 8, 3, 3}), Floats({12, 2, 2, 2})});
  CheckLayoutsAndGradient("conv2d { groups: 2 }", {Floats({2, 6, 3, 3}), Floats({6, 3, 2, 2})});
  CheckLayoutsAndGradient("conv2d { groups: 2 }", {Floats({2, 2, 3, 3}), Floats({2, 1, 2, 2})});
}

TEST_F(OpTest, Pooling) {
  const TestTensor image = {{1, 1, 2, 4}, {-1, -2, 3, 4, -5, -8, 7, 6}};
  ExpectResult("max_pool2d { kernel: [2, 2] }", {image}, {{1, 1, 1, 2}, {-1, 7}});
  ExpectResult("avg_pool2d { kernel: [2, 2] }", {image}, {{1, 1, 1, 2}, {-4, 5}});
  ExpectResult("max_pool2d { kernel: [2, 2] padding: [0, 1] }", {image},
               {{1, 1, 1, 3}, {-1, 7, 6}});
  ExpectResult("avg_pool2d { kernel: [2, 2] padding: [0, 1] }", {image},
               {{1, 1, 1, 3}, {-1.5, 0, 2.5}});
  // The values are far enough apart that no finite difference changes a window's largest.
  TestTensor spaced = Floats({2, 4, 4, 3});
  for (size_t index = 0; index < spaced.values.size(); ++index) {
    spaced.values[index] = static_cast<double>(index * 37 % 96) / 48 - 1;
  }
  for (const std::string name : {"max_pool2d", "avg_pool2d"}) {
    CheckLayoutsAndGradient(name + " { kernel: [3, 2] stride: [2, 1] padding: [1, 1] }", {spaced});
  }
}

TEST_F(OpTest, ImageRefusals) {
  const TestTensor x = Floats({1, 4, 3, 3});
  const TestTensor weight = Floats({2, 4, 2, 2});
  ExpectError("conv2d {}", {Floats({4, 3, 3}), weight}, "[samples, channels, height, width]");
  ExpectError("conv2d { groups: 4 }", {x, weight}, "cannot cut 4 channels and 2 outputs into 4");
  ExpectError("conv2d { groups: 2 }", {x, weight}, "must be 2, the channels of a group of 'v0'");
  ExpectError("conv2d { stride: [0, 1] }", {x, weight}, "stride must be [height, width]");
  ExpectError("conv2d { padding: [1, 9223372036854775807] }", {x, weight}, "padding must be");
  ExpectError("conv2d { dilation: [1, 3] }", {x, weight}, "does not fit in [1, 4, 3, 3]");
  ExpectError("max_pool2d {}", {x}, "kernel must be [height, width]");
  ExpectError("avg_pool2d { kernel: [3, 3] padding: [2, 0] }", {x}, "at most half the kernel");
}

TEST_F(OpTest, MicroBatchesLeaveTheResultAlone) {
  TestJob job;
  const auto input = [&](const std::string& name, const TestTensor& rows) {
    return job.Input(name, rows, 6, WithSbp("S(0)"));
  };
  const auto op = [&](const std::string& kind, const std::vector<std::string>& inputs) {
    return job.Op(kind, inputs);
  };
  const std::string ids = input("ids", Ids({6, 4}, 3));
  const std::string start = op("constant { value: 1 dtype: I64 }", {});
  std::string x = op("conv2d { groups: 2 }", {input("x", Floats({6, 2, 8, 4})),
                                              job.Variable("filter", Floats({2, 1, 1, 1}))});
  x = op("pad { axis: 3 after: 2 value: 0.5 }", {op("avg_pool2d { kernel: [2, 2] }", {x})});
  x = op("rotary {}", {x, op("arange { stop: 4 dtype: I64 }", {})});
  x = op("attention { key_mask: true segment_ids: true }",
         {x, x, x, op("not_equal {}", {ids, start}), ids});
  x = op(R"(einsum { equation: "bhtw,hwc->btc" })", {x, job.Variable("head", Floats({2, 4, 3}))});
  const std::string part =
      op("dynamic_slice { axis: 1 size: 2 }", {op("cumsum { axis: 1 }", {x}), start});
  x = op("dynamic_update { axis: 1 }", {x, part, start});
  x = op("where {}", {op("greater {}", {x, op("constant {}", {})}), x, op("sin {}", {x})});
  job.Output(op("sample {}", {x}));
  const std::string picked = op("gather { axis: 1 }", {op("sum { axes: 2 }", {x}), ids});
  const std::string loss = op(
      "add {}",
      {op("cross_entropy { label_smoothing: 0.1 }", {x, ids}),
       op("mean_squared_error {}", {picked, op("cross_entropy { per_token: true }", {x, ids})})});
  TestJob cut = job;
  job.Train(loss, "steps: 2 sgd { lr: 0.1 }");
  cut.Train(loss, "steps: 2 sgd { lr: 0.1 } micro_batches: 2");
  EXPECT_EQ(Difference(Succeed(cut, 2), Succeed(job)), "");
}

TEST(OpReferenceTest, IsCurrent) {
  const absl::StatusOr<std::string> page = OpReference();
  ASSERT_TRUE(page.ok()) << page.status();
  EXPECT_TRUE(*page == ReadText("docs/ops.md"))
      << "docs/ops.md is stale; run: " << kRegenerateOpReference;
}

}  // namespace
}  // namespace troupe
