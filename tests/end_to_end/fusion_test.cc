// Fusion and recorded launches: what they put in a plan, and that results hold.

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "job/kinds/elementwise.h"
#include "job/kinds/images.h"
#include "job/kinds/indexing.h"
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
  // Those of three axes pack the pieces of collectives.
  const auto has_heads = [](const Op& op) { return op.As<ops::Transpose>().perm.size() == 4; };
  EXPECT_EQ(
      Kernels(PlanOf(Trained(Gpt()), 4, "data=2,tensor=2"), ops::kTranspose, has_heads).size(), 0);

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
  EXPECT_EQ(Kernels(gpt, ops::kMatmul, &ops::Matmul::bias).size(), 12);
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

TEST(Fusion, AddsUpGradientsInTheirProducts) {
  const proto::Plan plan = PlanOf(Trained(Gpt(), "micro_batches: 4"), 2, "data=2");
  // Six in each layer, and the head, whose tied table's rows add to it.
  EXPECT_EQ(Kernels(plan, ops::kMatmul, &ops::Matmul::accumulates).size(), 13);
  const proto::Instruction rows =
      Kernels(plan, ops::kEmbeddingBackward, &ops::Embedding::addend).at(0);
  EXPECT_EQ(rows.input(2).buffer(), rows.output(0).buffer());
  // The gradients of q, k and v each add to the last.
  EXPECT_EQ(Kernels(plan, ops::kMatmul, &ops::Matmul::addend).size(), 4);
}

// So many tokens and classes that the logits take over 64 MiB on each of two ranks.
TestJob LargeHead(bool transposed) {
  constexpr int64_t kSamples = 6;
  constexpr int64_t kTime = 2801;
  constexpr int64_t kClasses = 4100;
  std::mt19937 random(1);
  TestJob job;
  TestTensor labels = RandomIds({kSamples, kTime}, random, kClasses);
  labels.values[5] = -100;
  const std::string x =
      job.Op("mul {}", {job.Input("x", Uniform({kSamples, kTime, 4}, random), kSamples),
                        job.Variable("scale", Uniform({4}, random))});
  const std::string weight =
      job.Variable("head", Uniform(transposed ? Shape{kClasses, 4} : Shape{4, kClasses}, random));
  const std::string logits = job.Op(
      "add {}", {job.Op(transposed ? "matmul { transpose_b: true }" : "matmul {}", {x, weight}),
                 job.Variable("bias", Uniform({kClasses}, random))});
  job.Op(transposed ? "cross_entropy {}" : "cross_entropy { label_smoothing: 0.1 }",
         {logits, job.Input("labels", labels, kSamples)}, "", "loss");
  return job;
}

TEST(Fusion, MakesLargeLogitsAChunkAtATime) {
  for (const bool transposed : {true, false}) {
    const TestJob job = Trained(LargeHead(transposed), transposed ? "micro_batches: 2" : "");
    const proto::Plan plan = PlanOf(job, 2, "data=2");
    EXPECT_EQ(Kernels(plan, ops::kCrossEntropyAndGradient).size(), transposed ? 2 : 3);
    EXPECT_LT(PeakBytes(plan), 52 << 20);
    EXPECT_EQ(Difference(RunJob(job, 2, {.layout = "data=2", .steps = 2}).value(),
                         RunJob(job, 1, {.steps = 2, .one_op_per_actor = true}).value()),
              "");
  }
}

TEST(Fusion, KeepsResultsOnAGpu) {
  SKIP_WITHOUT_EMULATOR();
  const EmulatedGpus gpus;
  for (const TestJob& model :
       {Gpt({.width = 32, .dropout = 0.1}), GatedModel(true), ResidualNetwork()}) {
    for (const auto& [precision, tolerance] : {std::pair("F32", 1e-4), {"BF16", 0.05}}) {
      const TestJob job = Trained(model, absl::StrCat("micro_batches: 2 precision: ", precision));
      EXPECT_EQ(Difference(RunJob(job, 2, On(gpus, {.layout = "data=2", .steps = 2})).value(),
                           RunJob(job, 1, On(gpus, {.steps = 2, .one_op_per_actor = true})).value(),
                           tolerance),
                "")
          << precision;
    }
  }
}

// A run of kernels in one actor becomes one CUDA graph.
TEST(Recording, CanTakeTheBackwardPassOfAMicroBatchWhole) {
  const TestJob job =
      Trained(Gpt({.width = 32, .dropout = 0.1}), "micro_batches: 4 precision: BF16");
  const proto::Plan plan = PlanOf(job, 1, "", kGpu);
  int backward = 0;
  for (const proto::Actor& actor : plan.actor()) {
    if (actor.role() != proto::Actor::BACKWARD || !actor.per_micro_batch()) continue;
    ++backward;
    EXPECT_TRUE(std::ranges::all_of(actor.instruction(), &proto::Instruction::has_kernel));
  }
  EXPECT_EQ(backward, 1);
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
