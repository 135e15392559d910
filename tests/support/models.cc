#include "tests/support/models.h"

#include <cmath>
#include <utility>

#include "job/plan/plan.h"
#include "runtime/drivers/run.h"

namespace troupe {
namespace {

constexpr const char* kSwap = "transpose { perm: [0, 2, 1, 3] }";

class GptWriter {
 public:
  explicit GptWriter(const GptShape& shape) : shape_(shape) {}

  TestJob Write() && {
    const Shape rows = {3 * shape_.batch, shape_.time};
    TestTensor labels = RandomIds(rows, random_, shape_.vocabulary);
    for (size_t index = 0; index < labels.values.size(); ++index) {
      if (index < 2 * shape_.time || index % 5 == 0) labels.values[index] = -100;
    }
    job_.Input("ids", RandomIds(rows, random_, shape_.vocabulary), shape_.batch);
    job_.Input("labels", std::move(labels), shape_.batch);
    std::string x =
        job_.Op("embedding {}",
                {Weight("tokens", {shape_.vocabulary, shape_.width}, "S(0)"), "ids"}, ByHand("B"));
    x = job_.Op("add {}", {x, Weight("positions", {shape_.time, shape_.width}, "B")}, Between());
    for (int layer = 0; layer < shape_.layers; ++layer) x = Block(absl::StrCat("h", layer, "."), x);
    job_.text += "variable { name: \"head\" tied_to: \"tokens\" }\n";
    job_.Op("matmul { transpose_b: true }", {Norm("norm", x), "head"}, "", "logits");
    job_.Op("cross_entropy {}", {"logits", "labels"}, "", "loss");
    return std::move(job_);
  }

 private:
  std::string ByHand(const std::string& sbp) const { return shape_.by_hand ? WithSbp(sbp) : ""; }
  std::string Between() const { return ByHand(shape_.sequence_split ? "S(1)" : "B"); }

  std::string Weight(const std::string& name, const Shape& shape, const std::string& sbp,
                     double around = 0) {
    return job_.Variable(name, Uniform(shape, random_, around - 0.4, around + 0.4), ByHand(sbp));
  }

  std::string Norm(const std::string& name, const std::string& x) {
    return job_.Op(
        "layer_norm {}",
        {x, Weight(name + ".w", {shape_.width}, "B", 1), Weight(name + ".b", {shape_.width}, "B")},
        ByHand("B"), name);
  }

  std::string Linear(const std::string& name, const std::string& x, int64_t inner, int64_t outer,
                     bool by_columns) {
    const std::string weight = Weight(name + ".w", {inner, outer}, by_columns ? "S(1)" : "S(0)");
    const std::string product =
        job_.Op("matmul {}", {x, weight}, by_columns ? "" : Between(), name);
    return job_.Op("add {}", {product, Weight(name + ".b", {outer}, by_columns ? "S(0)" : "B")});
  }

  std::string Block(const std::string& name, std::string x) {
    const int64_t width = shape_.width;
    const auto reshape = [](const Shape& to) {
      return absl::StrCat("reshape { shape: ", ToString(to), " }");
    };
    std::string h = Norm(name + "norm1", x);
    std::vector<std::string> heads;
    for (const std::string part : {"q", "k", "v"}) {
      const std::string flat = Linear(name + part, h, width, width, true);
      heads.push_back(job_.Op(
          kSwap,
          {job_.Op(reshape({-1, shape_.time, shape_.heads, width / shape_.heads}), {flat})}));
    }
    h = job_.Op(absl::StrCat("attention { causal: true dropout: ", shape_.dropout, " }"), heads);
    h = job_.Op(reshape({-1, shape_.time, width}), {job_.Op(kSwap, {h})});
    x = job_.Op("add {}", {x, Linear(name + "out", h, width, width, false)});
    h = job_.Op("gelu {}", {Linear(name + "up", Norm(name + "norm2", x), width, 4 * width, true)});
    h = job_.Op(absl::StrCat("dropout { rate: ", shape_.dropout, " }"), {h});
    return job_.Op("add {}", {x, Linear(name + "down", h, 4 * width, width, false)});
  }

  const GptShape& shape_;
  std::mt19937 random_{7};
  TestJob job_;
};

}  // namespace

TestJob Gpt(const GptShape& shape) { return GptWriter(shape).Write(); }

TestJob GatedModel(bool rotary, int64_t classes, const std::string& frozen) {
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

TestJob Trained(TestJob job, const std::string& more) {
  // A large eps keeps Adam from magnifying the rounding in gradients that are zero in theory.
  job.Train("loss",
            "steps: 4 clip_norm: 0.5 adamw { lr: 0.02 eps: 0.01 weight_decay: 0.1 } " + more);
  return job;
}

absl::StatusOr<Forecast> ForecastOf(const TestJob& job, int ranks, const std::string& layout,
                                    bool recompute) {
  TROUPE_ASSIGN_OR_RETURN(const JobFile file,
                          LaidOut(job, ranks, {.layout = layout, .recompute = recompute}));
  return MakeForecast(file, ranks, {});
}

proto::Plan PlanOf(const TestJob& job, int ranks, const std::string& layout, const Target& target) {
  return MakeForecast(LaidOut(job, ranks, {.layout = layout}).value(), ranks, target)
      .value()
      .plans[0];
}

std::vector<proto::Instruction> Kernels(const proto::Plan& plan, OpKind kind,
                                        const std::function<bool(const Op&)>& matches) {
  std::vector<proto::Instruction> found;
  for (const proto::Actor& actor : plan.actor()) {
    for (const proto::Instruction& instruction : actor.instruction()) {
      const Op op = ReadOp(instruction.kernel());
      if (op.Is(kind) && (!matches || matches(op))) found.push_back(instruction);
    }
  }
  return found;
}

RunSettings On(const EmulatedGpus& gpus, RunSettings settings) {
  settings.adjust = [&](proto::RunOptions& /*options*/, Process& process) {
    process.cuda = gpus.backend().get();
  };
  return settings;
}

std::vector<proto::Collective> CollectivesOf(const proto::Plan& plan) {
  std::vector<proto::Collective> collectives;
  ForEachCollective(plan, [&](const proto::Collective& collective, int64_t times) {
    if (!collective.cause().starts_with("all ranks agree"))
      collectives.insert(collectives.end(), times, collective);
  });
  return collectives;
}

}  // namespace troupe
