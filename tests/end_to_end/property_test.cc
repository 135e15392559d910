// Random graphs in random layouts, with random delays in the actors, give the one-rank result, in
// training and in evaluation. TROUPE_PROPERTY_CASES sets how many, and TROUPE_PROPERTY_SEED the
// first one's seed.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <map>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_join.h"
#include "runtime/drivers/run.h"
#include "tests/support/models.h"
#include "tests/support/test_job.h"

namespace troupe {
namespace {

// Draws a model from one stream of numbers and its layout from another, so that one seed gives the
// same model with a layout and without.
class RandomJob {
 public:
  RandomJob(uint32_t seed, bool laid_out) : model_(seed), layout_(~seed), laid_out_(laid_out) {
    micro_batches_ = 1 + Below(model_, 4);
    batch_ = micro_batches_ * (1 + Below(model_, 3));
    time_ = 1 + Below(model_, 6);
    by_hand_ = laid_out && Below(layout_, 2) == 0;
    if (by_hand_) AddPlacements();
    AddModel();
    if (laid_out) DrawFlags();
  }

  const TestJob& job() const { return job_; }
  int ranks() const { return ranks_; }
  bool is_pipeline() const { return stages_ > 1 && micro_batches_ > 1; }

  RunSettings WithFlags(RunSettings settings = {}) const {
    settings.layout = flags_.layout;
    settings.schedule = flags_.schedule;
    settings.chunks = flags_.chunks;
    return settings;
  }

  std::string Describe() const {
    return absl::StrCat(ranks_, " ranks, --layout=", flags_.layout, " --schedule=", flags_.schedule,
                        " --chunks=", flags_.chunks.value_or(1), ":\n", job_.text);
  }

 private:
  // Every activation is [batch, time, width].
  struct Activation {
    std::string name;
    int64_t width = 0;
  };

  static int Below(std::mt19937& random, size_t limit) {
    return static_cast<int>(random() % limit);
  }

  void DrawFlags() {
    flags_.schedule =
        std::array{"", "1f1b", "interleaved", "zero_bubble", "auto"}[Below(layout_, 5)];
    if (by_hand_) return;
    constexpr int kMostRanks = 8;
    std::vector<std::string> axes = {"data", "tensor", "pipeline", "pipeline", "replica"};
    if (time_ > 1) axes.insert(axes.end(), 2, "context");
    if (has_experts_) axes.insert(axes.end(), 3, "expert");
    std::map<std::string, int> sizes;
    for (int draws = 1 + Below(layout_, 3); draws > 0; --draws) {
      const int size = 2 + Below(layout_, 3) / 2;
      const std::string& axis = axes[Below(layout_, axes.size())];
      if (ranks_ * size <= kMostRanks && sizes.emplace(axis, size).second) ranks_ *= size;
    }
    stages_ = sizes.contains("pipeline") ? sizes["pipeline"] : 1;
    flags_.layout = absl::StrJoin(sizes, ",", absl::PairFormatter("="));
    flags_.chunks = 1 + Below(layout_, 2);
  }

  // Stages of one mesh side by side, as in a pipeline; or any meshes on any ranks.
  void AddPlacements() {
    const int stages = stages_ = 1 + Below(layout_, 3);
    rounds_ = 1 + Below(layout_, 2);
    const bool regular = Below(layout_, 2) == 0;
    const std::vector<Shape> meshes = {{1},    {2},    {2},    {3},      {2, 1},
                                       {2, 2}, {2, 2}, {3, 2}, {2, 2, 2}};
    const Shape& common = meshes[Below(layout_, stages == 1 ? meshes.size() : 7)];
    ranks_ = static_cast<int>(regular ? stages * ElementCount(common) : 6);
    std::vector<int64_t> all(ranks_);
    std::iota(all.begin(), all.end(), 0);
    for (int stage = 0; stage < stages; ++stage) {
      const Shape& mesh = regular ? common : meshes[Below(layout_, 8)];
      if (!regular) std::ranges::shuffle(all, layout_);
      const auto members =
          std::span(all).subspan(regular ? stage * ElementCount(mesh) : 0, ElementCount(mesh));
      absl::StrAppend(&job_.text, "placement { name: \"p", stage, "\" ranks: ", ToString(members),
                      " mesh: ", ToString(mesh), " }\n");
      mesh_axes_.push_back(static_cast<int>(mesh.size()));
    }
  }

  // The fields that place a tensor of this many axes, and in one case of `odds` give it an SBP.
  std::string Where(int axes, int odds, bool may_be_partial = false) {
    if (!by_hand_) return "";
    const int stage = Below(layout_, 8) == 0 ? Below(layout_, mesh_axes_.size()) : stage_;
    std::vector<std::string> entries;
    for (int axis = 0; axis < mesh_axes_[stage]; ++axis) {
      const int choice = Below(layout_, axes + (may_be_partial ? 2 : 1));
      entries.push_back(choice < axes    ? absl::StrCat("S(", choice, ")")
                        : choice == axes ? "B"
                                         : "P");
    }
    return absl::StrCat("placement: \"p", stage, "\"",
                        Below(layout_, odds) == 0 ? WithSbp(absl::StrJoin(entries, ", ")) : " ");
  }

  std::string Op(const std::string& kind, const std::vector<std::string>& inputs, int axes = 3) {
    const bool recompute = laid_out_ && Below(layout_, 3) == 0;
    return job_.Op(kind, inputs, Where(axes, 4, true) + (recompute ? "recompute: true" : ""));
  }

  // A new variable, or another use of one with this shape, under its own name or a tied one.
  std::string Weight(const Shape& shape) {
    const std::string name = absl::StrCat("w", names_++);
    const auto axes = static_cast<int>(shape.size());
    for (const auto& [known, value] : job_.weights) {
      if (value.shape != shape || Below(model_, 2) == 0) continue;
      if (Below(model_, 3) == 0) return known;
      absl::StrAppend(&job_.text, "variable { name: \"", name, "\" tied_to: \"", known, "\" ",
                      Where(axes, 2), " }\n");
      return name;
    }
    const bool frozen = Below(model_, 10) == 0;
    return job_.Variable(name, Uniform(shape, model_, -0.7, 0.7),
                         Where(axes, 2) + (frozen ? "frozen: true" : ""));
  }

  std::string Reshape(const std::string& x, const Shape& shape) {
    return Op(absl::StrCat("reshape { shape: ", ToString(shape), " }"), {x},
              static_cast<int>(shape.size()));
  }

  // With a joint projection for q, k and v, or with none.
  Activation Attend(const Activation& x) {
    const int64_t heads = x.width % 3 == 0 ? 3 : x.width % 2 == 0 ? 2 : 1;
    const int64_t head_width = x.width / heads;
    const int64_t keys = (Below(model_, 2) == 0 ? 1 : heads) * head_width;
    const std::string swap = "transpose { perm: [0, 2, 1, 3] }";
    const auto cut = [&](const std::string& flat, int64_t width) {
      return Op(swap, {Reshape(flat, {-1, time_, width / head_width, head_width})}, 4);
    };
    std::vector<std::string> inputs;
    if (Below(model_, 3) == 0) {
      inputs.assign(3, cut(x.name, x.width));
    } else {
      const std::string joint = Op("matmul {}", {x.name, Weight({x.width, x.width + 2 * keys})});
      for (const auto& [start, size] :
           {std::pair(0L, x.width), {x.width, keys}, {x.width + keys, keys}}) {
        inputs.push_back(
            cut(Op(absl::StrCat("slice { axis: 2 start: ", start, " stop: ", start + size, " }"),
                   {joint}),
                size));
      }
    }
    std::string kind = std::array{"", "causal: true ", "causal: true ",
                                  "causal: true window_left: 1 "}[Below(model_, 4)];
    if (Below(model_, 3) == 0) {
      kind += "segment_ids: true ";
      inputs.emplace_back("ids");
    }
    if (Below(model_, 3) == 0) {
      kind += "bias: true ";
      inputs.push_back(Weight({1, heads, time_, time_}));
    }
    const std::string y = Op(absl::StrCat("attention { ", kind, "dropout: 0.1 }"), inputs, 4);
    return {Reshape(Op(swap, {y}, 4), {-1, time_, x.width}), x.width};
  }

  // The routes are data, so that no rounding can change one.
  Activation Mix(const Activation& x) {
    constexpr int64_t kExperts = 5;
    has_experts_ = true;
    const std::string ids = Op("expand { shape: [-1, 2] }", {Reshape("ids", {-1, 1})}, 2);
    const std::string two = Op("constant { dtype: I64 value: 2 }", {}, 0);
    const std::string routes = Op("cumsum { axis: 1 }", {Op("floor_divide {}", {ids, two}, 2)}, 2);
    const std::string tokens = Reshape(x.name, {-1, x.width});
    const std::string weights =
        Reshape(Op("tanh {}", {Op("matmul {}", {tokens, Weight({x.width, 2})}, 2)}, 2), {-1, 2, 1});
    const std::string rows =
        Op("expand { shape: [-1, 2, -1] }", {Reshape(tokens, {-1, 1, x.width})});
    const auto experts = [&](const Shape& shape) {
      return job_.Variable(absl::StrCat("w", names_++), Uniform(shape, model_, -0.7, 0.7),
                           Where(3, 2));
    };
    std::string h = Op("routed_matmul {}", {rows, experts({kExperts, x.width, 3}), routes});
    // A softmax over a token's experts mixes rows that lie on different ranks.
    h = Op(Below(model_, 4) == 0 ? "softmax { axis: 1 }" : "sigmoid {}", {h});
    h = Op("mul {}",
           {Op("routed_matmul {}", {h, experts({kExperts, 3, x.width}), routes}), weights});
    return {Reshape(Op("sum { axes: 1 }", {h}, 2), {-1, time_, x.width}), x.width};
  }

  Activation Shift(const Activation& x) {
    const std::string padded = Op("pad { axis: 1 before: 1 }", {x.name});
    return {Op("add {}", {x.name, Op(absl::StrCat("slice { axis: 1 start: 0 stop: ", time_, " }"),
                                     {padded})}),
            x.width};
  }

  Activation Repeat(const Activation& x) {
    const std::string weight = Weight({x.width, x.width});
    const std::string zero = Op("constant {}", {}, 0);
    const std::string name = absl::StrCat("loop", names_++);
    job_.Op(absl::StrCat(R"(output: ")", name, R"(.count" while_loop { max_iterations: 3
        condition { input: ["h", "i"] output: "more" op { output: "n" constant { value: )",
                         Below(model_, 4), R"( } }
                    op { output: "more" input: ["i", "n"] less {} } }
        body { input: ["h", "i"] output: ["next", "j"] op { output: "one" constant { value: 1 } }
               op { output: "j" input: ["i", "one"] add {} } op { output: "p" input: ["h", ")",
                         weight, R"("] matmul {} }
               op { output: "d" input: "p" dropout { rate: 0.2 } } op { output: "next" input: "d" tanh {} } } })"),
            {x.name, zero}, Where(3, 4, true), name);
    return {name, x.width};
  }

  Activation Layer(const Activation& x, const Activation& earlier) {
    const int64_t width = 2 + Below(model_, 4);
    switch (Below(model_, 18)) {
      case 0:
        return {Op("matmul {}", {x.name, Weight({x.width, width})}), width};
      case 1:
        return {Op("matmul { transpose_b: true }", {x.name, Weight({width, x.width})}), width};
      case 2: {
        const std::string weight = Op("transpose { perm: [1, 0] }", {Weight({width, x.width})}, 2);
        return {Reshape(Op("matmul {}", {Reshape(x.name, {-1, x.width}), weight}, 2),
                        {-1, time_, width}),
                width};
      }
      case 3:
        return {Op("add {}", {x.name, Weight({time_, x.width})}), x.width};
      case 4:
        return {Op("mul {}", {Weight({x.width}), x.name}), x.width};
      case 5:
        return {Op(Below(model_, 2) == 0 ? "tanh {}" : "gelu {}", {x.name}), x.width};
      case 6:
        return {Op("layer_norm { eps: 0.1 }", {x.name, Weight({x.width}), Weight({x.width})}),
                x.width};
      case 7:
        return {Op(absl::StrCat("softmax { axis: ", 1 + Below(model_, 2), " }"), {x.name}),
                x.width};
      case 8:
        return {Op("dropout { rate: 0.25 }", {x.name}), x.width};
      case 9:
        return {Op("sub {}", {x.name, Op("mean { axes: 1 keep_dims: true }", {x.name})}), x.width};
      case 10:
      case 12:
      case 13:
        return Attend(x);
      case 14:
        return Mix(x);
      case 15:
        return Shift(x);
      case 11:
        return Repeat(x);
      default:
        if (earlier.width == x.width) return {Op("add {}", {earlier.name, x.name}), x.width};
        const std::string joined = Op("concat { axis: 2 }", {x.name, earlier.name});
        return {Op(absl::StrCat("slice { axis: 2 start: 1 stop: ", x.width + 2, " }"), {joined}),
                x.width + 1};
    }
  }

  void AddModel() {
    constexpr int64_t kClasses = 5;
    constexpr int64_t kWidth = 4;
    // The held-out rows need not fill a batch, or a whole number of them.
    const int64_t held_out = 1 + Below(model_, 3 * batch_);
    const Shape rows = {2 * batch_ + held_out, time_};
    absl::StrAppend(&job_.text, "evaluation { every: 2 held_out_fraction: ",
                    static_cast<double>(held_out) / static_cast<double>(rows[0]), " }\n");
    const std::string ids =
        job_.Input("ids", RandomIds(rows, model_, kClasses), batch_, Where(2, 1));
    const std::string x =
        job_.Input("x", Uniform({rows[0], time_, kWidth}, model_), batch_, Where(3, 1, true));
    std::vector<Activation> path = {
        {Op("add {}", {Op("embedding {}", {Weight({kClasses, kWidth}), ids}), x}), kWidth}};
    const int layers = 2 + Below(model_, 8);
    for (int layer = 0; layer < layers; ++layer) {
      stage_ = (layer + 1) * stages_ * rounds_ / (layers + 1) % stages_;
      path.push_back(Layer(path.back(), path[Below(model_, path.size())]));
    }
    const Activation& last = path.back();
    const std::string logits =
        Op("matmul { transpose_b: true }", {last.name, Weight({kClasses, last.width})});
    const std::string labels =
        job_.Input("labels", RandomIds(rows, model_, kClasses), batch_, Where(2, 1));
    std::string loss = Op("cross_entropy { ignore_index: 0 }", {logits, labels}, 0);
    loss =
        Op("add {}",
           {loss, Op("mean {}", {Op("tanh {}", {path[Below(model_, path.size())].name})}, 0)}, 0);
    const std::string weight = Weight({kWidth});
    loss = Op("add {}", {loss, Op("mean {}", {Op("mul {}", {weight, weight}, 1)}, 0)}, 0);
    job_.Output(path[Below(model_, path.size())].name);
    const bool adam = Below(model_, 2) == 0;
    job_.Train(loss, absl::StrCat("steps: 3 shuffle: true clip_norm: ", Below(model_, 2),
                                  adam ? " adamw { lr: 0.02 eps: 0.1 weight_decay: 0.1 }"
                                       : " sgd { lr: 0.05 momentum: 0.5 }",
                                  laid_out_ ? absl::StrCat(" micro_batches: ", micro_batches_,
                                                           " zero: ", Below(layout_, 4))
                                            : ""));
  }

  std::mt19937 model_;
  std::mt19937 layout_;
  const bool laid_out_;
  bool by_hand_ = false;  // With placements and SBP, rather than by --layout.
  TestJob job_;
  RunSettings flags_;
  bool has_experts_ = false;
  int ranks_ = 1;
  int stages_ = 1;
  int rounds_ = 1;  // How often the layers go round the stages.
  int micro_batches_ = 1;
  int64_t batch_ = 1;
  int64_t time_ = 1;
  std::vector<int> mesh_axes_;  // Of each placement.
  int stage_ = 0;
  int names_ = 0;
};

uint32_t FromEnvironment(const char* name, uint32_t fallback) {
  const char* text = std::getenv(name);
  return text == nullptr ? fallback : std::stoul(text);
}

TEST(Property, TheLayoutNeverChangesTheAnswer) {
  const uint32_t first = FromEnvironment("TROUPE_PROPERTY_SEED", 0);
  for (uint32_t seed = first; seed < first + FromEnvironment("TROUPE_PROPERTY_CASES", 100);
       ++seed) {
    const RandomJob spread(seed, true);
    SCOPED_TRACE(absl::StrCat("seed ", seed, " on ", spread.Describe()));
    std::atomic<uint32_t> firings = seed;
    const auto delay = [&](int /*rank*/, const std::string& /*actor*/) {
      const uint32_t draw = (firings++ * 0x9E3779B1U) >> 24U;
      if (draw < 16) std::this_thread::sleep_for(std::chrono::microseconds(20 * draw));
    };
    const absl::StatusOr<RunResult> alone =
        RunJob(RandomJob(seed, false).job(), 1, {.one_op_per_actor = true});
    RunSettings settings = spread.WithFlags({.one_op_per_actor = seed % 5 == 0,
                                             .communication_thread = seed % 4 != 0,
                                             .before_firing = delay});
    const absl::StatusOr<RunResult> result = RunJob(spread.job(), spread.ranks(), settings);
    ASSERT_TRUE(alone.ok()) << alone.status();
    ASSERT_TRUE(result.ok()) << result.status();
    ASSERT_EQ(Difference(*result, *alone), "");

    // With two chunks on a stage, --schedule=zero_bubble also moves them.
    if (!spread.is_pipeline() || (settings.schedule == "zero_bubble" && settings.chunks == 2))
      continue;
    settings.schedule = settings.schedule != "1f1b" ? "1f1b"
                        : settings.chunks == 2      ? "auto"
                                                    : "zero_bubble";
    const absl::StatusOr<RunResult> reordered = RunJob(spread.job(), spread.ranks(), settings);
    ASSERT_TRUE(reordered.ok()) << reordered.status();
    ASSERT_EQ(Difference(*reordered, *result, 0), "") << "against " << settings.schedule;
  }
}

TEST(Property, EmulatedGpusGiveTheCpusAnswerInAnyOrderOfWork) {
  SKIP_WITHOUT_EMULATOR();
  using Order = emulator::Settings::Order;
  const uint32_t first = FromEnvironment("TROUPE_PROPERTY_SEED", 0);
  for (uint32_t seed = first; seed < first + FromEnvironment("TROUPE_PROPERTY_CASES", 30); ++seed) {
    const RandomJob spread(seed, true);
    SCOPED_TRACE(absl::StrCat("seed ", seed, " on ", spread.Describe()));
    const EmulatedGpus gpus({.threads = static_cast<Order>(seed % 3),
                             .streams = seed % 2 == 0 ? Order::kReverse : Order::kShuffled,
                             .seed = seed,
                             .most_blocks = 1 + seed % 7});
    const absl::StatusOr<RunResult> result =
        RunJob(spread.job(), spread.ranks(),
               On(gpus, spread.WithFlags({.one_op_per_actor = seed % 5 == 0})));
    ASSERT_TRUE(result.ok()) << result.status();
    ASSERT_EQ(Difference(*result, RunJob(RandomJob(seed, false).job(), 1).value()), "");
  }
}

TEST(Property, MixedPrecisionStaysNearFloat32InAnyLayout) {
  const uint32_t first = FromEnvironment("TROUPE_PROPERTY_SEED", 0);
  for (uint32_t seed = first; seed < first + FromEnvironment("TROUPE_PROPERTY_CASES", 40); ++seed) {
    const RandomJob spread(seed, true);
    TestJob job = spread.job();
    SCOPED_TRACE(absl::StrCat("seed ", seed, " on ", spread.Describe()));
    const absl::StatusOr<RunResult> wide =
        RunJob(job, spread.ranks(), spread.WithFlags({.steps = 1}));
    ASSERT_TRUE(wide.ok()) << wide.status();
    job.text.insert(job.text.rfind("steps: 3"), "precision: BF16 ");
    RunSettings settings = spread.WithFlags({.steps = 1, .one_op_per_actor = seed % 5 == 0});
    std::optional<EmulatedGpus> gpus;
    if (TROUPE_EMULATOR_BUILT && seed % 2 == 0) settings = On(gpus.emplace(), settings);
    const absl::StatusOr<RunResult> mixed = RunJob(job, spread.ranks(), settings);
    ASSERT_TRUE(mixed.ok()) << mixed.status();
    ASSERT_EQ(Difference(*mixed, *wide, 0.05), "");
  }
}

}  // namespace
}  // namespace troupe
