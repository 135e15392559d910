#include "tests/support/models.h"

#include <algorithm>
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

class DecoderWriter {
 public:
  explicit DecoderWriter(const DecoderShape& shape)
      : shape_(shape), width_(shape.heads * shape.head_width) {}

  TestJob Write() && {
    constexpr int64_t kClasses = 12;
    const Shape rows = {3 * shape_.batch, shape_.time};
    job_.Input("ids", RandomIds(rows, random_, kClasses), shape_.batch);
    if (shape_.masks) {
      TestTensor segments = RandomIds(rows, random_, 3);
      for (auto row = segments.values.begin(); row != segments.values.end(); row += shape_.time)
        std::sort(row, row + shape_.time);
      job_.Input("segments", std::move(segments), shape_.batch);
      job_.Op("cast { to: BOOL }", {"ids"}, "", "kept");
    }
    job_.Op(absl::StrCat("arange { stop: ", shape_.time, " dtype: I32 }"), {}, "", "positions");
    std::string x = job_.Op("embedding {}", {Weight("tokens", {kClasses, width_}), "ids"});
    for (int layer = 0; layer < shape_.layers; ++layer) {
      const std::string name = absl::StrCat("h", layer, ".");
      x = job_.Op("add {}", {x, Attend(name, Norm(name + "norm1", x))});
      const std::string h = Norm(name + "norm2", x);
      x = job_.Op("add {}", {x, shape_.experts > 0 ? Mixture(name, h) : FeedForward(name, h)});
    }
    std::string logits = job_.Op("matmul { transpose_b: true }", {Norm("norm", x), "tokens"});
    std::string labels =
        Slice(job_.Op("pad { axis: 1 after: 1 value: -100 }", {"ids"}), 1, 1, shape_.time + 1);
    if (shape_.shifts) {
      logits = Slice(logits, 1, 0, -1);
      labels = Slice("ids", 1, 1, shape_.time);
    }
    job_.Op("cross_entropy {}", {Reshape(logits, {-1, kClasses}), Reshape(labels, {-1})}, "",
            "loss");
    return std::move(job_);
  }

 private:
  std::string Weight(const std::string& name, const Shape& shape) {
    return job_.Variable(name, Uniform(shape, random_, -0.4, 0.4));
  }
  std::string Norm(const std::string& name, const std::string& x) {
    return job_.Op("rms_norm {}", {x, job_.Variable(name, Uniform({width_}, random_, 0.5, 1.5))});
  }
  std::string Linear(const std::string& name, const std::string& x, int64_t inputs,
                     int64_t outputs) {
    return job_.Op("matmul {}", {x, Weight(name, {inputs, outputs})});
  }
  std::string Reshape(const std::string& x, const Shape& shape) {
    return job_.Op(absl::StrCat("reshape { shape: ", ToString(shape), " }"), {x});
  }
  std::string Slice(const std::string& x, int axis, int64_t start, int64_t stop) {
    return job_.Op(absl::StrCat("slice { axis: ", axis, " start: ", start, " stop: ", stop, " }"),
                   {x});
  }

  std::string Attend(const std::string& name, const std::string& x) {
    const int64_t keys = shape_.key_heads * shape_.head_width;
    std::string joint;
    if (shape_.joint) {
      joint = job_.Op("add {}", {Linear(name + "qkv", x, width_, width_ + 2 * keys),
                                 Weight(name + "qkv.bias", {width_ + 2 * keys})});
    }
    std::vector<std::string> inputs;
    int64_t start = 0;
    for (const std::string part : {"q", "k", "v"}) {
      const int64_t size = part == "q" ? width_ : keys;
      const std::string flat = shape_.joint ? Slice(joint, 2, start, start + size)
                                            : Linear(name + part, x, width_, size);
      start += size;
      inputs.push_back(job_.Op(
          kSwap, {Reshape(flat, {-1, shape_.time, size / shape_.head_width, shape_.head_width})}));
      if (part != "v") inputs.back() = job_.Op("rotary {}", {inputs.back(), "positions"});
    }
    if (shape_.masks) inputs.insert(inputs.end(), {"kept", "segments"});
    const std::string y = job_.Op(
        absl::StrCat("attention { causal: true ",
                     shape_.masks ? "key_mask: true segment_ids: true dropout: 0.1" : "", " }"),
        inputs);
    return Linear(name + "out", Reshape(job_.Op(kSwap, {y}), {-1, shape_.time, width_}), width_,
                  width_);
  }

  std::string FeedForward(const std::string& name, const std::string& x) {
    const std::string h = job_.Op("gelu {}", {Linear(name + "up", x, width_, 4 * width_)});
    return Linear(name + "down", h, 4 * width_, width_);
  }

  std::string Routed(const std::string& name, const std::string& x, const std::string& ids,
                     int64_t inputs, int64_t outputs) {
    const std::string y =
        job_.Op("routed_matmul {}", {x, Weight(name, {shape_.experts, inputs, outputs}), ids});
    if (!shape_.expert_bias) return y;
    return job_.Op(
        "add {}",
        {y, job_.Op("embedding {}", {Weight(name + ".bias", {shape_.experts, outputs}), ids})});
  }

  // The routes come from the data, so that no rounding can change one.
  std::string Mixture(const std::string& name, const std::string& x) {
    const std::string routes = job_.Input(
        name + "routes", RandomIds({3 * shape_.batch, shape_.time, 2}, random_, shape_.experts),
        shape_.batch);
    const std::string ids = Reshape(routes, {-1, 2});
    const std::string tokens = Reshape(x, {-1, width_});
    const std::string chances =
        job_.Op("softmax { axis: 1 }", {Linear(name + "router", tokens, width_, shape_.experts)});
    const std::string weights = Reshape(job_.Op("gather { axis: 1 }", {chances, ids}), {-1, 2, 1});
    const std::string rows =
        job_.Op("expand { shape: [-1, 2, -1] }", {Reshape(tokens, {-1, 1, width_})});
    const std::string both = Routed(name + "experts.up", rows, ids, width_, 4 * width_);
    const std::string inner =
        job_.Op("mul {}", {job_.Op("silu {}", {Slice(both, 2, 0, 2 * width_)}),
                           Slice(both, 2, 2 * width_, 4 * width_)});
    const std::string terms =
        job_.Op("mul {}", {Routed(name + "experts.down", inner, ids, 2 * width_, width_), weights});
    return Reshape(job_.Op("sum { axes: 1 }", {terms}), {-1, shape_.time, width_});
  }

  const DecoderShape& shape_;
  const int64_t width_;
  std::mt19937 random_{11};
  TestJob job_;
};

}  // namespace

TestJob Decoder(const DecoderShape& shape) { return DecoderWriter(shape).Write(); }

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

Forecast ForecastWith(const TestJob& job, int ranks, const RunSettings& settings,
                      const Target& target) {
  return MakeForecast(LaidOut(job, ranks, settings).value(), ranks, target).value();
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
