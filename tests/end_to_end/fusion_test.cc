// Fusion, mixed precision and recorded launches: what they put in a plan, and that results hold.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "job/plan.h"
#include "runtime/run.h"
#include "tests/support/models.h"
#include "tests/support/stand_in_gpu.h"

namespace troupe {
namespace {

constexpr const char* kSwap = "transpose { perm: [0, 2, 1, 3] }";

// One block with a joint projection for 4 heads of queries and 2 of keys and values, a gated
// feed-forward half, and RMS norms. `frozen` holds further fields of its matrices.
TestJob GatedModel(bool rotary, int64_t classes = 11, const std::string& frozen = "") {
  std::mt19937 random(3);
  TestJob job;
  const auto matrix = [&](const std::string& name, const Shape& shape) {
    TestTensor values = Uniform(shape, random, -0.4, 0.4);
    for (double& value : values.values) value = std::round(value * 256) / 256;  // Exact in BF16.
    return job.Variable(name, values, frozen);
  };
  const auto norm = [&](const std::string& name, const std::string& x) {
    return job.Op("rms_norm {}", {x, job.Variable(name, Uniform({16}, random, 0.5, 1.5))});
  };
  job.Input("ids", RandomIds({8, 6}, random, classes), 4);
  job.Input("labels", RandomIds({8, 6}, random, classes), 4);
  std::string x = job.Op("embedding {}", {matrix("tokens", {classes, 16}), "ids"});
  const std::string joint = job.Op("matmul {}", {norm("norm1", x), matrix("qkv", {16, 32})});
  job.Op("arange { stop: 6 dtype: I32 }", {}, "", "positions");
  std::vector<std::string> heads;
  for (const auto& [start, stop] : {std::pair(0, 16), {16, 24}, {24, 32}}) {
    const std::string part =
        job.Op(absl::StrCat("slice { axis: 2 start: ", start, " stop: ", stop, " }"), {joint});
    heads.push_back(job.Op(
        kSwap,
        {job.Op(absl::StrCat("reshape { shape: [-1, 6, ", (stop - start) / 4, ", 4] }"), {part})}));
    if (rotary && stop < 32) heads.back() = job.Op("rotary {}", {heads.back(), "positions"});
  }
  std::string h = job.Op(kSwap, {job.Op("attention { causal: true dropout: 0.1 }", heads)});
  h = job.Op("matmul {}", {job.Op("reshape { shape: [-1, 6, 16] }", {h}), matrix("out", {16, 16})});
  x = job.Op("add {}", {x, h});
  h = norm("norm2", x);
  const std::string gate = job.Op("silu {}", {job.Op("matmul {}", {h, matrix("gate", {16, 24})})});
  h = job.Op("mul {}", {gate, job.Op("matmul {}", {h, matrix("up", {16, 24})})});
  h = job.Op("dropout { rate: 0.1 }", {job.Op("matmul {}", {h, matrix("down", {24, 16})})});
  h = job.Op("matmul { transpose_b: true }", {norm("norm3", job.Op("add {}", {x, h})), "tokens"});
  job.Op("cross_entropy {}",
         {job.Op(absl::StrCat("reshape { shape: [-1, ", classes, "] }"), {h}),
          job.Op("reshape { shape: -1 }", {"labels"})},
         "", "loss");
  return job;
}

TestJob ResidualNetwork() {
  std::mt19937 random(5);
  TestJob job;
  const auto layer = [&](const std::string& name, const std::string& x) {
    std::vector<std::string> inputs = {job.Op(
        "conv2d { padding: [1, 1] }", {x, job.Variable(name, Uniform({3, 3, 3, 3}, random))})};
    for (const std::string part : {".weight", ".bias", ".mean", ".variance"}) {
      inputs.push_back(job.Variable(name + part, Uniform({3}, random, 0.5, 1),
                                    inputs.size() > 2 ? "frozen: true" : ""));
    }
    return job.Op("batch_norm {}", inputs);
  };
  job.Input("images", Uniform({8, 3, 5, 5}, random), 4);
  job.Input("labels", RandomIds({8}, random, 7), 4);
  const std::string first = job.Op("relu {}", {layer("first", "images")});
  std::string x = job.Op("relu {}", {job.Op("add {}", {layer("second", first), first})});
  x = job.Op("matmul {}",
             {job.Op("mean { axes: [2, 3] }", {x}), job.Variable("w", Uniform({3, 7}, random))});
  x = job.Op("gelu { tanh: true }",
             {job.Op("add {}", {x, job.Variable("b", Uniform({7}, random))})});
  job.Op("cross_entropy { label_smoothing: 0.1 }", {x, "labels"}, "", "loss");
  return job;
}

proto::Plan PlanOf(const TestJob& job, int ranks = 1, const std::string& layout = "",
                   const Target& target = {}) {
  return MakeForecast(LaidOut(job, ranks, {.layout = layout}).value(), ranks, target)
      .value()
      .plans[0];
}

// Those of this kind, which have this attribute if one is named.
std::vector<proto::Instruction> Kernels(const proto::Plan& plan, const std::string& kind,
                                        const std::string& attribute = "") {
  std::vector<proto::Instruction> found;
  for (const proto::Actor& actor : plan.actor()) {
    for (const proto::Instruction& instruction : actor.instruction()) {
      if (instruction.kernel().kind() != kind) continue;
      if (attribute.empty() || ReadAttributes(instruction.kernel()).Has(attribute))
        found.push_back(instruction);
    }
  }
  return found;
}

RunSettings On(StandInGpu& gpu, RunSettings settings = {}) {
  settings.adjust = [&](proto::RunOptions& /*options*/, Process& process) { process.cuda = &gpu; };
  return settings;
}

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
  EXPECT_EQ(Kernels(PlanOf(Trained(Gpt()), 1, "", {.one_op_per_actor = true}), "transpose").size(),
            16);
  EXPECT_EQ(Kernels(PlanOf(Trained(Gpt()), 4, "data=2,tensor=2"), "transpose").size(), 0);

  const proto::Plan packed = PlanOf(Trained(GatedModel(false)), 2, "data=2");
  EXPECT_EQ(Kernels(packed, "attention_backward", "packed_heads").size(), 1);
  const proto::Plan turned = PlanOf(Trained(GatedModel(true)), 2, "data=2");
  EXPECT_EQ(Kernels(turned, "rotary", "time_major").size(), 4);
  EXPECT_EQ(Kernels(turned, "slice").size(), Kernels(packed, "slice").size() + 3);
  for (const proto::Plan& plan : {packed, turned}) {
    EXPECT_EQ(Kernels(plan, "transpose").size() + Kernels(plan, "pad").size(), 0);
  }
}

TEST(Fusion, JoinsElementwiseOpsToTheirNeighbours) {
  const proto::Plan gpt = PlanOf(Trained(Gpt()), 2, "data=2");
  const auto has_bias = [](const proto::Instruction& product) { return product.input_size() == 3; };
  EXPECT_EQ(std::ranges::count_if(Kernels(gpt, "matmul"), has_bias), 12);
  EXPECT_EQ(Kernels(gpt, "layer_norm", "addend").size(), 4);
  EXPECT_EQ(Kernels(gpt, "layer_norm_backward", "addend").size(), 4);

  const proto::Plan gated = PlanOf(Trained(GatedModel(false)));
  for (const std::string kind : {"silu", "silu_backward"})
    EXPECT_EQ(Kernels(gated, kind).size(), 0);

  const proto::Plan images = PlanOf(Trained(ResidualNetwork()));
  EXPECT_EQ(Kernels(images, "batch_norm_apply", "relu").size(), 2);
  EXPECT_EQ(Kernels(images, "batch_norm_apply", "addend").size(), 1);
  EXPECT_EQ(Kernels(images, "matmul", "activation").size(), 1);
}

TEST(Fusion, WritesTheGradientOverTheLogitsUnlessTheyAreNeeded) {
  const auto overwrites = [](const proto::Plan& plan, const std::string& kind) {
    const proto::Instruction kernel = Kernels(plan, kind).at(0);
    return kernel.input(1).buffer() == kernel.output(0).buffer();
  };
  EXPECT_TRUE(overwrites(PlanOf(Trained(Gpt(), "micro_batches: 2")), "cross_entropy_and_gradient"));
  EXPECT_TRUE(overwrites(PlanOf(Trained(Gpt({.by_hand = true})), 2), "cross_entropy_backward"));

  // A second loss reads the logits after the first one's gradient.
  TestJob job = Gpt();
  const std::string penalty = job.Op("mean {}", {job.Op("mul {}", {"logits", "logits"})});
  job.Train(job.Op("add {}", {penalty, job.Op("cross_entropy {}", {"logits", "labels"})}));
  EXPECT_FALSE(overwrites(PlanOf(job), "cross_entropy_and_gradient"));
  EXPECT_EQ(Difference(RunJob(job, 1).value(), RunJob(job, 1, {.one_op_per_actor = true}).value()),
            "");
}

TEST(Fusion, LeavesALossApartWhoseGradientNeedsIt) {
  TestJob job = Gpt();
  job.Train(job.Op("mul {}", {"loss", "loss"}));
  EXPECT_EQ(Kernels(PlanOf(job), "cross_entropy_and_gradient").size(), 0);
  EXPECT_EQ(Difference(RunJob(job, 1).value(), RunJob(job, 1, {.one_op_per_actor = true}).value()),
            "");
}

// On a CPU, TF32 is F32, so padding must change nothing at all.
TEST(Fusion, PadsAnOddVocabularyInside) {
  const TestJob model = GatedModel(false, 1001);
  const TestJob job = Trained(model, "precision: TF32 micro_batches: 2");
  const proto::Instruction loss = Kernels(PlanOf(job), "cross_entropy_and_gradient").at(0);
  EXPECT_EQ(loss.input(1).shape(1), 1024);
  EXPECT_EQ(
      Difference(RunJob(job, 2, {.layout = "data=2"}).value(), RunJob(Trained(model), 1).value()),
      "");

  TestJob faulty = job;
  faulty.data["labels"].values[3] = 1001;
  const absl::Status status = RunJob(faulty, 1).status();
  EXPECT_NE(status.message().find("labels from 0 to 1000"), std::string::npos) << status;
}

TEST(MixedPrecision, MultipliesBF16AndAddsGradientsInF32) {
  const TestJob job = Trained(Gpt(), "precision: BF16 zero: 1");
  const proto::Plan plan = PlanOf(job, 4, "data=2,tensor=2", {.device = DeviceKind::kCuda});
  for (const proto::Instruction& product : Kernels(plan, "matmul")) {
    EXPECT_EQ(product.input(0).dtype(), proto::BF16) << product.name();
    const bool is_weight = product.output(0).shape_size() == 2;
    EXPECT_TRUE(!is_weight || product.output(0).dtype() == proto::F32) << product.name();
  }
  EXPECT_EQ(Kernels(plan, "attention_backward").at(0).input(0).dtype(), proto::BF16);
  for (const proto::Actor& actor : plan.actor()) {
    for (const proto::Instruction& instruction : actor.instruction()) {
      const bool adds = instruction.has_collective() &&
                        instruction.collective().kind() <= proto::Collective::REDUCE_SCATTER;
      EXPECT_FALSE(adds && instruction.input(0).dtype() == proto::BF16) << instruction.name();
    }
  }
  for (const auto* state : {&plan.variable(), &plan.optimizer_state()}) {
    for (const proto::StoredTensor& tensor : *state) EXPECT_EQ(tensor.dtype(), proto::F32);
  }
}

TEST(MixedPrecision, NearlyHalvesActivations) {
  const TestJob model = Gpt({.batch = 64, .time = 32, .vocabulary = 200});
  const auto bytes = [&](const std::string& more) {
    return PlanOf(Trained(model, more), 1, "", {.device = DeviceKind::kCuda})
        .memory()
        .activation_bytes();
  };
  EXPECT_LT(bytes("precision: BF16"), 0.65 * bytes(""));
}

TEST(MixedPrecision, FollowsTheFloat32LossCurve) {
  for (const TestJob& model : {Gpt({.dropout = 0.1}), GatedModel(true), ResidualNetwork()}) {
    const RunResult wide = RunJob(Trained(model), 1, {.steps = 30}).value();
    ASSERT_LT(wide.losses.back(), 0.9 * wide.losses.front());
    StandInGpu gpu;
    const TestJob job = Trained(model, "precision: BF16 zero: 3");
    for (const RunSettings& settings : {RunSettings{.layout = "data=2", .steps = 30},
                                        On(gpu, {.layout = "tensor=2", .steps = 30})}) {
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

TEST(Recording, ReplaysMostKernelsWithTheRightSlots) {
  for (const double dropout : {0.0, 0.1}) {
    const TestJob job =
        Trained(Gpt({.layers = 3, .dropout = dropout}), "micro_batches: 4 shuffle: true");
    const RunSettings settings = {.layout = "pipeline=3", .steps = 7};
    StandInGpu gpu;
    EXPECT_EQ(Difference(RunJob(job, 3, On(gpu, settings)).value(),
                         RunJob(job, 3, settings).value(), 1e-6),
              "");
    EXPECT_GT(gpu.replayed, 0);
  }
  StandInGpu gpu;
  ASSERT_TRUE(RunJob(Trained(Gpt()), 1, On(gpu)).ok());
  EXPECT_GT(gpu.replayed, 20 * gpu.launched);
}

}  // namespace
}  // namespace troupe
