#include "runtime/calibrate/probes.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/shape.h"

namespace troupe {
namespace {

class Writer {
 public:
  std::string Op(std::string_view kind, const std::vector<std::string>& inputs = {},
                 std::string_view more = "") {
    std::string name = absl::StrCat("t", names_++);
    absl::StrAppend(&text_, "op { output: '", name, "' ", kind, " ", more);
    for (const std::string& input : inputs) absl::StrAppend(&text_, " input: '", input, "'");
    text_ += " }\n";
    return name;
  }

  std::string Weight(const Shape& shape, std::string_view more = "init { normal { std: 0.03 } }") {
    std::string name = absl::StrCat("t", names_++);
    absl::StrAppend(&text_, "variable { name: '", name, "' shape: ", ToString(shape), " ", more,
                    " }\n");
    return name;
  }
  std::string Ones(int64_t size, std::string_view more = "") {
    return Weight({size}, absl::StrCat("init { constant: 1 } ", more));
  }

  std::string Uniform(const Shape& shape) {
    return Op(absl::StrCat("uniform { shape: ", ToString(shape), " }"), {}, "sbp: 'S(0)'");
  }
  std::string Ids(const Shape& shape, int64_t limit) {
    const std::string scale = Op(absl::StrCat("constant { value: ", limit - 1, " }"));
    return Op("cast { to: I32 }", {Op("mul {}", {Uniform(shape), scale})});
  }
  std::string Reshape(const std::string& x, const Shape& shape) {
    return Op(absl::StrCat("reshape { shape: ", ToString(shape), " }"), {x});
  }
  std::string Linear(const std::string& x, int64_t inputs, int64_t outputs) {
    return Op("matmul {}", {x, Weight({inputs, outputs})});
  }

  std::string Finish(const std::string& logits, const std::string& labels,
                     proto::Train::Precision precision) {
    const std::string loss = Op("cross_entropy {}", {logits, labels});
    return absl::StrCat(text_, "train { loss: '", loss,
                        "' adamw { lr: 1e-5 } precision: ", proto::Train::Precision_Name(precision),
                        " }\n");
  }
  std::string& text() { return text_; }

 private:
  std::string text_;
  int names_ = 0;
};

// As GPT-2, or with `gated` as Llama.
std::string Transformer(int64_t batch, int64_t time, int64_t width, bool gated,
                        proto::Train::Precision precision) {
  constexpr std::string_view kSwap = "transpose { perm: [0, 2, 1, 3] }";
  const int64_t head = width < 256 ? 32 : 64;
  const int64_t classes = 2 * width;
  Writer job;
  const auto norm = [&](const std::string& x) {
    return job.Op(gated ? "rms_norm {}" : "layer_norm {}", {x, job.Ones(width)});
  };
  const std::string positions = job.Op(absl::StrCat("arange { stop: ", time, " dtype: I32 }"));
  std::string x =
      job.Op("embedding {}", {job.Weight({classes, width}), job.Ids({batch, time}, classes)});
  for (int layer = 0; layer < 3; ++layer) {
    std::string h = norm(x);
    std::vector<std::string> heads;
    for (int part = 0; part < 3; ++part) {
      heads.push_back(
          job.Op(kSwap, {job.Reshape(job.Linear(h, width, width), {batch, time, -1, head})}));
      if (gated && part < 2) heads.back() = job.Op("rotary {}", {heads.back(), positions});
    }
    h = job.Reshape(job.Op(kSwap, {job.Op("attention { causal: true }", heads)}),
                    {batch, time, width});
    x = job.Op("add {}", {x, job.Linear(h, width, width)});
    h = norm(x);
    const int64_t hidden = (gated ? 3 : 4) * width;
    std::string inner = job.Op(gated ? "silu {}" : "gelu {}", {job.Linear(h, width, hidden)});
    if (gated) inner = job.Op("mul {}", {inner, job.Linear(h, width, hidden)});
    x = job.Op("add {}", {x, job.Linear(inner, hidden, width)});
  }
  const std::string logits = job.Linear(norm(x), width, classes);
  return job.Finish(logits, job.Ids({batch, time}, classes), precision);
}

std::string Perceptron(int64_t batch, int64_t width, proto::Train::Precision precision) {
  constexpr int64_t kClasses = 16;
  Writer job;
  std::string x = job.Uniform({batch, 4 * width});
  for (const int64_t inputs : {4 * width, 2 * width}) {
    x = job.Op("relu {}",
               {job.Op("add {}", {job.Linear(x, inputs, inputs / 2), job.Weight({inputs / 2})})});
  }
  const std::string logits = job.Linear(x, width, kClasses);
  return job.Finish(logits, job.Ids({batch}, kClasses), precision);
}

std::string ConvolutionalNetwork(int64_t batch, int64_t inputs, int64_t channels,
                                 proto::Train::Precision precision) {
  constexpr int64_t kSide = 32;
  constexpr int64_t kClasses = 16;
  Writer job;
  std::string x = job.Uniform({batch, inputs, kSide, kSide});
  for (const int64_t outputs : {channels, 2 * channels, 4 * channels}) {
    x = job.Op("conv2d { padding: [1, 1] }", {x, job.Weight({outputs, inputs, 3, 3})});
    x = job.Op("batch_norm {}",
               {x, job.Ones(outputs), job.Weight({outputs}), job.Ones(outputs, "frozen: true"),
                job.Ones(outputs, "frozen: true")});
    x = job.Op("relu {}", {job.Op("max_pool2d { kernel: [2, 2] }", {x})});
    inputs = outputs;
  }
  const int64_t features = inputs * (kSide / 8) * (kSide / 8);
  const std::string logits = job.Linear(job.Reshape(x, {batch, features}), features, kClasses);
  return job.Finish(logits, job.Ids({batch}, kClasses), precision);
}

}  // namespace

std::vector<std::string> ModelProbes(int scale, int ranks, proto::Train::Precision precision) {
  const auto grown = [&](double first, double factor, int64_t multiple) {
    return RoundUp(std::llround(first * std::pow(factor, scale)), multiple);
  };
  const int64_t width = grown(60, 1.45, scale < 3 ? 32 : 64);
  const int64_t time = grown(32, 1.5, 16);
  const int64_t samples = ranks * grown(3, 1.25, 1);
  return {Transformer(samples, time, width, false, precision),
          Transformer(samples, time, width, true, precision),
          Perceptron(ranks * grown(32, 1.7, 16), width, precision),
          ConvolutionalNetwork(ranks * grown(12, 1.5, 4), 3, grown(8, 1.4, 8), precision),
          ConvolutionalNetwork(ranks * grown(24, 1.7, 4), 1, 16, precision)};
}

std::string LinkProbe(std::span<const int> ranks, std::span<const int64_t> bytes) {
  Writer job;
  job.text() =
      absl::StrCat("placement { name: 'probe' ranks: [", absl::StrJoin(ranks, ", "), "] }\n");
  for (const int64_t size : bytes) {
    const std::string terms =
        job.Op(absl::StrCat("constant { shape: ", size / 4, " value: 1 }"), {}, "sbp: 'P'");
    const std::string first =
        job.Op("slice { axis: 0 start: 0 stop: 1 }", {job.Op("identity {}", {terms}, "sbp: 'B'")});
    absl::StrAppend(&job.text(), "output: '", first, "'\n");
  }
  return job.text();
}

}  // namespace troupe
