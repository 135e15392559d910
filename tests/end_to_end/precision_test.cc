// Mixed precision: what it puts in a plan, and that results hold.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>
#include <vector>

#include "job/kinds/images.h"
#include "job/kinds/layers.h"
#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "job/kinds/training.h"
#include "job/ops/registry.h"
#include "job/plan/plan.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

TEST(MixedPrecision, MultipliesBF16AndAddsGradientsInF32) {
  const TestJob job = Trained(Gpt(), "precision: BF16 zero: 1");
  const proto::Plan plan = PlanOf(job, 4, "data=2,tensor=2", kGpu);
  for (const proto::Instruction& product : Kernels(plan, ops::kMatmul)) {
    EXPECT_EQ(PartOf(plan, product.input(0)).dtype(), proto::BF16) << product.name();
    const bool is_weight = PartOf(plan, product.output(0)).shape_size() == 2;
    EXPECT_TRUE(!is_weight || PartOf(plan, product.output(0)).dtype() == proto::F32)
        << product.name();
  }
  EXPECT_EQ(PartOf(plan, Kernels(plan, ops::kAttentionBackward).at(0).input(0)).dtype(),
            proto::BF16);
  for (const proto::Actor& actor : plan.actor()) {
    for (const proto::Instruction& instruction : actor.instruction()) {
      const bool adds = instruction.has_collective() &&
                        instruction.collective().kind() <= proto::Collective::REDUCE_SCATTER;
      EXPECT_FALSE(adds && PartOf(plan, instruction.input(0)).dtype() == proto::BF16)
          << instruction.name();
    }
  }
  for (const auto* state : {&plan.variable(), &plan.optimizer_state()}) {
    for (const proto::StoredTensor& tensor : *state) EXPECT_EQ(tensor.dtype(), proto::F32);
  }
}

// The product's count of operations is also too large for 64 bits.
TEST(MixedPrecision, IsModelledAtTheSpeedOfTensorCores) {
  TestJob job;
  job.text = "variable { name: 'w' shape: [4194304, 4194304] init { constant: 1 } }\n";
  job.Op("mean {}", {job.Op("matmul {}", {"w", "w"})}, "", "loss");
  for (const auto& [more, flops] : {std::pair("", 50e12), {"precision: BF16", 520e12}}) {
    const Forecast forecast =
        MakeForecast(LaidOut(Trained(job, more), 1, {}).value(), 1, kGpu).value();
    EXPECT_NEAR(forecast.step_seconds * flops / (3 * 2 * 0x1p66), 1, 0.01) << more;
  }
}

TEST(MixedPrecision, NearlyHalvesActivations) {
  const TestJob model = Gpt({.batch = 64, .time = 32, .vocabulary = 200});
  const auto bytes = [&](const std::string& more) {
    return PlanOf(Trained(model, more), 1, "", kGpu).memory().activation_bytes();
  };
  EXPECT_LT(bytes("precision: BF16"), 0.65 * bytes(""));
}

TEST(MixedPrecision, FollowsTheFloat32LossCurve) {
  SKIP_WITHOUT_EMULATOR();
  for (const TestJob& model : {Gpt({.dropout = 0.1}), GatedModel(true), ResidualNetwork()}) {
    const RunResult wide = RunJob(Trained(model), 1, {.steps = 30}).value();
    ASSERT_LT(wide.losses.back(), 0.9 * wide.losses.front());
    const EmulatedGpus gpus;
    const TestJob job = Trained(model, "precision: BF16 zero: 3");
    for (const RunSettings& settings : {RunSettings{.layout = "data=2", .steps = 30},
                                        On(gpus, {.layout = "tensor=2", .steps = 30})}) {
      const RunResult mixed = RunJob(job, 2, settings).value();
      EXPECT_EQ(Difference({{30}, mixed.losses}, {{30}, wide.losses}, 0.01), "");
      EXPECT_NE(Difference({{30}, mixed.losses}, {{30}, wide.losses}, 1e-5), "");
      EXPECT_EQ(Difference(RunJob(job, 2, settings).value(), mixed, 0), "");
    }
  }
}

TEST(MixedPrecision, KeepsAFrozenVariableInBF16Alone) {
  const TestJob wide = GatedModel(true, 11, "frozen: true");
  const TestJob narrow = GatedModel(true, 11, "frozen: true dtype: BF16");
  for (const std::string more : {"", "precision: BF16 micro_batches: 2"}) {
    EXPECT_EQ(Difference(RunJob(Trained(narrow, more), 2, {.layout = "data=2"}).value(),
                         RunJob(Trained(wide, more), 2, {.layout = "data=2"}).value()),
              "");
    EXPECT_LT(PlanOf(Trained(narrow, more)).memory().variable_bytes(),
              0.6 * PlanOf(Trained(wide, more)).memory().variable_bytes());
  }
}

TEST(MixedPrecision, RoundsTheInitOfAFrozenVariable) {
  TestJob job;
  job.text = "variable { name: 'v' shape: 5 frozen: true init { normal { std: 1 } } }\n";
  job.Output("v");
  const std::vector<double> wide = RunJob(job, 1).value().outputs.at("v").values;
  job.text.insert(job.text.find("frozen"), "dtype: BF16 ");
  const std::vector<double> narrow = RunJob(job, 1).value().outputs.at("v").values;
  for (size_t index = 0; index < wide.size(); ++index) {
    EXPECT_NEAR(narrow[index], wide[index], std::abs(wide[index]) / 256);
    EXPECT_EQ(std::bit_cast<uint32_t>(static_cast<float>(narrow[index])) & 0xFFFFU, 0);
  }
}

// Under ZeRO the copies are made anew in each step. Evaluations use their memory in between.
TEST(MixedPrecision, HasTheOptimiserWriteTheCopies) {
  TestJob model = Gpt();
  model.text += "evaluation { every: 3 held_out_fraction: 0.3 }";
  const TestJob job = Trained(model, "precision: BF16 micro_batches: 2");
  const TestJob sharded = Trained(model, "precision: BF16 micro_batches: 2 zero: 1");
  const proto::Plan plan = PlanOf(job, 2, "data=2");
  const auto has_copy = [](const proto::Instruction& update) { return update.output_size() == 4; };
  EXPECT_EQ(plan.prologue_size(), 13);
  EXPECT_EQ(std::ranges::count_if(Kernels(plan, ops::kAdamWUpdate), has_copy), 13);
  // Under ZeRO it is the copies that are gathered.
  EXPECT_TRUE(
      std::ranges::any_of(Kernels(PlanOf(sharded, 2, "data=2"), ops::kAdamWUpdate), has_copy));

  SKIP_WITHOUT_EMULATOR();
  const EmulatedGpus gpus;
  const RunSettings settings = {.layout = "data=2,pipeline=2", .steps = 8};
  for (const RunSettings& each : {settings, On(gpus, settings)}) {
    EXPECT_EQ(Difference(RunJob(job, 4, each).value(), RunJob(sharded, 4, each).value(), 1e-6), "");
  }
}

TEST(MixedPrecision, KeepsImagesNarrowAndTheirChannelsLastOnAGpu) {
  const proto::Plan plan = PlanOf(Trained(ResidualNetwork(), "precision: BF16"), 2, "data=2", kGpu);
  for (const OpKind kind : std::initializer_list<OpKind>{
           ops::kConv2d, ops::kConv2dBackwardInput, ops::kConv2dBackwardWeight, ops::kChannelSum,
           ops::kBatchNormApply, ops::kBatchNormSums, ops::kBatchNormInputGradient}) {
    const std::vector<proto::Instruction> kernels = Kernels(plan, kind);
    ASSERT_FALSE(kernels.empty()) << kind.name();
    EXPECT_EQ(Kernels(plan, kind, DefinitionOf(KindNamed(kind.name())).is_fused).size(),
              kernels.size())
        << kind.name();
    for (const proto::Instruction& kernel : kernels) {
      EXPECT_EQ(PartOf(plan, kernel.input(0)).dtype(), proto::BF16) << kernel.name();
    }
  }
  EXPECT_EQ(Kernels(plan, ops::kBatchNormApply, &ops::BatchNormApply::relu).size(), 2);
  // Of the images, of the gradient that enters the last layer, and of two weights in both passes.
  EXPECT_EQ(Kernels(plan, ops::kTranspose).size(), 6);
}

// Layers that follow a convolution into its layout and layers that do not, on [6, 4, 5, 3] images.
TestJob RandomImageModel(uint32_t seed, bool laid_out) {
  std::mt19937 random(seed);
  std::mt19937 layout(~seed);
  TestJob job;
  int names = 0;
  const auto split = [&](int axes) {
    const auto axis = static_cast<int>(layout() % 8);
    return laid_out && axis < axes ? WithSbp(absl::StrCat("S(", axis, ")")) : "";
  };
  const auto weight = [&](const Shape& shape, const std::string& more = "") {
    return job.Variable(absl::StrCat("w", names++),
                        Uniform(shape, random, more.empty() ? -0.5 : 0.5),
                        more + split(static_cast<int>(shape.size())));
  };
  const auto op = [&](const std::string& kind, const std::vector<std::string>& inputs) {
    return job.Op(kind, inputs,
                  split(4) + (laid_out && layout() % 4 == 0 ? " recompute: true" : ""));
  };
  const auto layer = [&](const std::string& x, const std::string& earlier) {
    const std::vector<Shape> broadcasting = {{}, {3}, {5, 3}, {4, 1, 1}, {1, 4, 1, 3}};
    switch (random() % 10) {
      case 0:
        return op("conv2d {}", {x, weight({4, 4, 1, 1})});
      case 1:
        return op("conv2d { padding: [1, 0] groups: 4 }", {x, weight({4, 1, 3, 1})});
      case 2:
        return op("batch_norm { eps: 0.1 }",
                  {x, weight({4}), weight({4}), weight({4}, "frozen: true "),
                   weight({4}, "frozen: true ")});
      case 3:
        return op("avg_pool2d { kernel: [3, 1] stride: [1, 1] padding: [1, 0] }", {x});
      case 4:
        return op("mul {}", {weight(broadcasting[random() % broadcasting.size()]), x});
      case 5:
        return op("tanh {}", {op("add {}", {x, earlier})});
      case 6:
        return op("dropout { rate: 0.2 }", {x});
      case 7:
        return op("slice { axis: 1 start: 2 stop: 6 }", {op("concat { axis: 1 }", {earlier, x})});
      case 8:
        return op("sub {}", {x, job.Op("mean { axes: [1, 3] keep_dims: true }", {x})});
      default:
        return op("softmax { axis: 1 }", {x});
    }
  };
  const std::string images = job.Input("images", Uniform({6, 2, 5, 3}, random), 6, split(2));
  std::vector<std::string> path = {
      op("conv2d { padding: [1, 1] }", {images, weight({4, 2, 3, 3})})};
  for (int depth = 0; depth < 6; ++depth) {
    const std::string earlier = path[random() % path.size()];
    path.push_back(layer(path.back(), earlier));
  }
  job.Output(path[random() % path.size()]);
  const std::string pooled =
      op("max_pool2d { kernel: [2, 2] }", {op("conv2d {}", {path.back(), weight({3, 4, 2, 2})})});
  job.Op("mean {}", {job.Op("mul {}", {pooled, pooled})}, "", "loss");
  return job;
}

// The emulator's TF32 is F32, so there the layout of images must change nothing beyond rounding.
TEST(MixedPrecision, ChannelsLastNeverChangesTheAnswer) {
  SKIP_WITHOUT_EMULATOR();
  for (uint32_t seed = 0; seed < 40; ++seed) {
    const TestJob spread = RandomImageModel(seed, true);
    SCOPED_TRACE(spread.text);
    const RunResult plain = RunJob(Trained(RandomImageModel(seed, false)), 1).value();
    const EmulatedGpus gpus;
    const absl::StatusOr<RunResult> moved =
        RunJob(Trained(spread, absl::StrCat("precision: TF32 zero: ", seed % 4)), 3, On(gpus));
    ASSERT_TRUE(moved.ok()) << moved.status();
    ASSERT_EQ(Difference(*moved, plain), "");
    const absl::StatusOr<RunResult> mixed = RunJob(Trained(spread, "precision: BF16"), 3, On(gpus));
    ASSERT_TRUE(mixed.ok()) << mixed.status();
    ASSERT_EQ(Difference({{4}, mixed->losses}, {{4}, plain.losses}, 0.05), "");
  }
}

}  // namespace
}  // namespace troupe
