#include "tests/support/models.h"

#include <utility>

#include "job/plan.h"

namespace troupe {
namespace {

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
    const std::string swap = "transpose { perm: [0, 2, 1, 3] }";
    const auto reshape = [](const Shape& to) {
      return absl::StrCat("reshape { shape: ", ToString(to), " }");
    };
    std::string h = Norm(name + "norm1", x);
    std::vector<std::string> heads;
    for (const std::string part : {"q", "k", "v"}) {
      const std::string flat = Linear(name + part, h, width, width, true);
      heads.push_back(job_.Op(
          swap, {job_.Op(reshape({-1, shape_.time, shape_.heads, width / shape_.heads}), {flat})}));
    }
    h = job_.Op(absl::StrCat("attention { causal: true dropout: ", shape_.dropout, " }"), heads);
    h = job_.Op(reshape({-1, shape_.time, width}), {job_.Op(swap, {h})});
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

std::vector<proto::Collective> CollectivesOf(const proto::Plan& plan) {
  std::vector<proto::Collective> collectives;
  ForEachCollective(plan, [&](const proto::Collective& collective, int64_t times) {
    if (!collective.cause().starts_with("all ranks agree"))
      collectives.insert(collectives.end(), times, collective);
  });
  return collectives;
}

}  // namespace troupe
