// Fusion and recorded launches: what they put in a plan, and that results hold.

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "job/kinds/elementwise.h"
#include "job/kinds/images.h"
#include "job/kinds/layers.h"
#include "job/kinds/losses.h"
#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "job/plan/plan.h"
#include "runtime/drivers/run.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

TEST(Fusion, KeepsResultsInEveryLayout) {
  for (const TestJob& model : {Gpt({.dropout = 0.1}), GatedModel(false), GatedModel(true)}) {
    const RunResult unfused = RunJob(Trained(model), 1, {.one_op_per_actor = true}).value();
    EXPECT_EQ(Difference(RunJob(Trained(model), 1, {.recompute = true}).value(), unfused), "");
    EXPECT_EQ(
        Difference(RunJob(Trained(model, "zero: 3"), 3, {.layout = "data=3"}).value(), unfused),
        "");
    EXPECT_EQ(
        Difference(RunJob(Trained(model, "micro_batches: 4"), 4, {.layout = "tensor=2,pipeline=2"})
                       .value(),
                   unfused),
        "");
  }
  const TestJob images = Trained(ResidualNetwork());
  EXPECT_EQ(Difference(RunJob(images, 3, {.layout = "data=3"}).value(),
                       RunJob(images, 1, {.one_op_per_actor = true}).value()),
            "");
}

TEST(Fusion, ReadsHeadsWhereTheProjectionsWroteThem) {
  EXPECT_EQ(
      Kernels(PlanOf(Trained(Gpt()), 1, "", {.one_op_per_actor = true}), ops::kTranspose).size(),
      16);
  EXPECT_EQ(Kernels(PlanOf(Trained(Gpt()), 4, "data=2,tensor=2"), ops::kTranspose).size(), 0);

  const proto::Plan packed = PlanOf(Trained(GatedModel(false)), 2, "data=2");
  EXPECT_EQ(Kernels(packed, ops::kAttentionBackward, &ops::Attention::packed_heads).size(), 1);
  const proto::Plan turned = PlanOf(Trained(GatedModel(true)), 2, "data=2");
  EXPECT_EQ(Kernels(turned, ops::kRotary, &ops::Rotary::time_major).size(), 4);
  EXPECT_EQ(Kernels(turned, ops::kSlice).size(), Kernels(packed, ops::kSlice).size() + 3);
  for (const proto::Plan& plan : {packed, turned}) {
    EXPECT_EQ(Kernels(plan, ops::kTranspose).size() + Kernels(plan, ops::kPad).size(), 0);
  }
}

TEST(Fusion, JoinsElementwiseOpsToTheirNeighbours) {
  const proto::Plan gpt = PlanOf(Trained(Gpt()), 2, "data=2");
  const auto has_bias = [](const proto::Instruction& product) { return product.input_size() == 3; };
  EXPECT_EQ(std::ranges::count_if(Kernels(gpt, ops::kMatmul), has_bias), 12);
  EXPECT_EQ(Kernels(gpt, ops::kLayerNorm, &ops::Norm::addend).size(), 4);
  EXPECT_EQ(Kernels(gpt, ops::kLayerNormBackward, &ops::NormBackward::addend).size(), 4);

  const proto::Plan gated = PlanOf(Trained(GatedModel(false)));
  for (const OpKind kind : std::initializer_list<OpKind>{ops::kSilu, ops::kSiluBackward})
    EXPECT_EQ(Kernels(gated, kind).size(), 0);

  const proto::Plan images = PlanOf(Trained(ResidualNetwork()));
  EXPECT_EQ(Kernels(images, ops::kBatchNormApply, &ops::BatchNormApply::relu).size(), 2);
  EXPECT_EQ(Kernels(images, ops::kBatchNormApply, &ops::BatchNormApply::addend).size(), 1);
  EXPECT_EQ(Kernels(images, ops::kMatmul, &ops::Matmul::activation).size(), 1);
}

TEST(Fusion, WritesTheGradientOverTheLogitsUnlessTheyAreNeeded) {
  const auto overwrites = [](const proto::Plan& plan, OpKind kind) {
    const proto::Instruction kernel = Kernels(plan, kind).at(0);
    return kernel.input(1).buffer() == kernel.output(0).buffer();
  };
  EXPECT_TRUE(
      overwrites(PlanOf(Trained(Gpt(), "micro_batches: 2")), ops::kCrossEntropyAndGradient));
  EXPECT_TRUE(overwrites(PlanOf(Trained(Gpt({.by_hand = true})), 2), ops::kCrossEntropyBackward));

  // A second loss reads the logits after the first one's gradient.
  TestJob job = Gpt();
  const std::string penalty = job.Op("mean {}", {job.Op("mul {}", {"logits", "logits"})});
  job.Train(job.Op("add {}", {penalty, job.Op("cross_entropy {}", {"logits", "labels"})}));
  EXPECT_FALSE(overwrites(PlanOf(job), ops::kCrossEntropyAndGradient));
  EXPECT_EQ(Difference(RunJob(job, 1).value(), RunJob(job, 1, {.one_op_per_actor = true}).value()),
            "");
}

TEST(Fusion, LeavesALossApartWhoseGradientNeedsIt) {
  TestJob job = Gpt();
  job.Train(job.Op("mul {}", {"loss", "loss"}));
  EXPECT_EQ(Kernels(PlanOf(job), ops::kCrossEntropyAndGradient).size(), 0);
  EXPECT_EQ(Difference(RunJob(job, 1).value(), RunJob(job, 1, {.one_op_per_actor = true}).value()),
            "");
}

// On a CPU, TF32 is F32, so padding must change nothing at all.
TEST(Fusion, PadsAnOddVocabularyInside) {
  const TestJob model = GatedModel(false, 1001);
  const TestJob job = Trained(model, "precision: TF32 micro_batches: 2");
  const proto::Plan plan = PlanOf(job);
  const proto::Instruction loss = Kernels(plan, ops::kCrossEntropyAndGradient).at(0);
  EXPECT_EQ(PartOf(plan, loss.input(1)).shape(1), 1024);
  EXPECT_EQ(
      Difference(RunJob(job, 2, {.layout = "data=2"}).value(), RunJob(Trained(model), 1).value()),
      "");

  TestJob faulty = job;
  faulty.data["labels"].values[3] = 1001;
  const absl::Status status = RunJob(faulty, 1).status();
  EXPECT_NE(status.message().find("labels from 0 to 1000"), std::string::npos) << status;
}

// On a CPU, TF32 is F32, so joining must change nothing beyond rounding.
TEST(Fusion, JoinsProductsThatShareAnInput) {
  const TestJob model = Gpt({.batch = 32, .dropout = 0.1});
  const auto products = [&](const std::string& more, int ranks, const std::string& layout) {
    return Kernels(PlanOf(Trained(model, more), ranks, layout), ops::kMatmul).size();
  };
  // In two layers, q, k and v have one product for three, and so have both their gradients.
  EXPECT_EQ(products("precision: TF32", 2, "data=2"), products("", 2, "data=2") - 12);
  EXPECT_EQ(products("precision: TF32", 2, "tensor=2"), products("", 2, "tensor=2"));
  EXPECT_EQ(products("precision: TF32 zero: 3", 2, "data=2"), products("", 2, "data=2"));
  const proto::Plan plan = PlanOf(Trained(model, "precision: BF16"), 1, "", kGpu);
  EXPECT_EQ(Kernels(plan, ops::kAttentionBackward, &ops::Attention::packed_heads).size(), 2);
  EXPECT_EQ(Kernels(plan, ops::kPad).size(), 0);

  const RunResult apart = RunJob(Trained(model), 1).value();
  for (const std::string more : {"", "zero: 1", "micro_batches: 4"}) {
    const TestJob job = Trained(model, "precision: TF32 " + more);
    EXPECT_EQ(Difference(RunJob(job, 4, {.layout = "data=2,pipeline=2"}).value(), apart), "");
    EXPECT_EQ(Difference(RunJob(job, 1, {.recompute = true}).value(), apart), "");
  }
}

TEST(Fusion, JoinsProductsOnlyWhereThatMovesLess) {
  const auto gated = [](int64_t columns, const std::string& more) {
    std::mt19937 random(1);
    TestJob job;
    const std::string x = job.Op("mul {}", {job.Input("x", Uniform({99, 32}, random), 99),
                                            job.Variable("scale", Uniform({32}, random))});
    const auto product = [&](const std::string& name) {
      return job.Op("matmul { transpose_b: true }",
                    {x, job.Variable(name, Uniform({columns, 32}, random))}, "", name + ".y");
    };
    job.Op("mean {}", {job.Op("mul {}", {job.Op("silu {}", {product("gate")}), product("up")})}, "",
           "loss");
    job.Output("up.y");
    return Trained(job, more);
  };
  EXPECT_EQ(Kernels(PlanOf(gated(4, "precision: TF32")), ops::kMatmul).size(), 3);
  EXPECT_EQ(Kernels(PlanOf(gated(128, "precision: TF32")), ops::kMatmul).size(), 6);
  EXPECT_EQ(
      Difference(RunJob(gated(4, "precision: TF32"), 1).value(), RunJob(gated(4, ""), 1).value()),
      "");
}

TEST(Recording, ReplaysMostKernelsWithTheRightSlots) {
  SKIP_WITHOUT_EMULATOR();
  using emulator::Counts;
  for (const double dropout : {0.0, 0.1}) {
    const TestJob job =
        Trained(Gpt({.layers = 3, .dropout = dropout}), "micro_batches: 4 shuffle: true");
    const RunSettings settings = {.layout = "pipeline=3", .steps = 7};
    const EmulatedGpus gpus;
    // A trace that times each op launches the kernels one by one.
    RunSettings one_by_one = settings;
    one_by_one.trace = true;
    one_by_one.adjust = [&](proto::RunOptions& options, Process& process) {
      options.set_trace_ops(true);
      process.cuda = gpus.backend().get();
    };
    const RunResult launched = RunJob(job, 3, one_by_one).value();
    EXPECT_EQ(gpus.Count(&Counts::replayed), 0);
    EXPECT_EQ(Difference(launched, RunJob(job, 3, settings).value()), "");

    const int64_t kernels = gpus.Count(&Counts::launched);
    EXPECT_EQ(Difference(RunJob(job, 3, On(gpus, settings)).value(), launched, 0), "");
    // Neither dropout nor the sums over micro-batches end a graph.
    EXPECT_GT(gpus.Count(&Counts::replayed), kernels * 9 / 10);
  }
  const EmulatedGpus gpus;
  ASSERT_TRUE(RunJob(Trained(Gpt()), 1, On(gpus)).ok());
  EXPECT_GT(gpus.Count(&Counts::replayed), 20 * gpus.Count(&Counts::launched));
}

}  // namespace
}  // namespace troupe
