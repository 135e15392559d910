#include "api/graph.h"

#include <barrier>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "api/layers.h"
#include "api/scope.h"
#include "tests/api/language_model.h"
#include "tests/api/op_cases.h"
#include "tests/api/ranks.h"

namespace troupe::api {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

struct Layout {
  std::string name;
  int ranks = 1;
  Shape mesh;
  std::string rows;  // The inputs' SBP. Empty: local tensors.
  int zero = 0;
  int64_t micro_batches = 1;
  bool pipeline = false;
  std::string device = "cpu";
};

// Makes step s eagerly if bit s of `eager` is set, and by the graph otherwise.
Floats Train(const Layout& layout, unsigned eager, const std::string& job_path = "") {
  manual_seed(3);
  Model model;
  model.first.set_recompute(true);
  TensorOptions rows;
  if (!layout.rows.empty()) {
    const Placement placement =
        layout.pipeline ? Placement("cpu", {0, 1}) : Placement::all(layout.device, layout.mesh);
    rows = {.placement = placement, .sbp = layout.rows};
    absl::Status placed = model.to_global(placement);
    if (layout.pipeline) placed.Update(model.second.to_global(Placement("cpu", {2, 3})));
    if (layout.mesh.size() == 2) {
      placed.Update(model.first.up.weight.place(placement, "B, S(0)"));
      placed.Update(model.first.down.weight.place(placement, "B, S(1)"));
      placed.Update(model.tokens.weight.place(placement, "B, S(0)"));
    }
    EXPECT_EQ(placed, absl::OkStatus());
  }
  const Optimizer optimizer = Optimizer::adamw(
      model.parameters(),
      {.lr = 0.02, .weight_decay = 0.1, .clip_norm = 1, .schedule = {2, Schedule::kCosine, 0, 9}});
  EXPECT_TRUE(optimizer.set_lr_scale(model.first.up.weight, 3).ok());
  Graph graph({.optimizer = optimizer,
               .micro_batches = layout.micro_batches,
               .zero = layout.zero,
               .inputs = {{.name = "ids", .file = "text", .format = "tokens { format: BYTES }"},
                          {.file = "text", .format = "tokens { format: BYTES next: true }"}},
               .steps = kSteps},
              [&](const Tensor& ids, const Tensor& labels) { return model.Loss(ids, labels); });
  Floats losses;
  for (int64_t step = 0; step < kSteps; ++step) {
    const Tensor ids = Batch(step, 0, rows);
    const Tensor labels = Batch(step, 1, rows);
    const bool is_eager = (eager >> step & 1U) != 0;
    const Tensor loss = is_eager ? model.Loss(ids, labels) : graph(ids, labels);
    if (is_eager) {
      EXPECT_EQ(loss.backward(), absl::OkStatus());
      EXPECT_EQ(optimizer.step(), absl::OkStatus());
      optimizer.zero_grad();
    }
    std::ranges::copy(Values(loss), std::back_inserter(losses));
  }
  if (!job_path.empty() && rank() == 0) std::ofstream(job_path) << graph.job_text().value_or("");
  return losses;
}

TEST(GraphTest, EagerCapturedAndExportedTrainingGiveTheSameLosses) {
  const Floats expected = Train({}, 0b1111);
  ASSERT_EQ(expected.size(), kSteps);
  EXPECT_LT(expected.back(), expected.front() - 0.1);
  std::vector<Layout> layouts = {{"local"},
                                 {"one rank", 1, {}, "S(0)"},
                                 {"data", 2, {}, "S(0)"},
                                 {"ZeRO 1", 3, {}, "S(0)", 1},
                                 {"ZeRO 3, uneven", 4, {}, "S(0)", 3, 2},
                                 {"data and tensor", 4, {2, 2}, "S(0), B"},
                                 {"pipeline", 4, {}, "S(0)", 0, 3, true}};
  if (TROUPE_EMULATOR_BUILT)
    layouts.push_back({.name = "GPU", .ranks = 2, .rows = "S(0)", .device = "cuda"});
  const std::string job = ScratchFile("job.txtpb");
  for (const Layout& layout : layouts) {
    OnRanks(layout.ranks, [&] {
      EXPECT_THAT(Train(layout, 0b1111), Near(expected)) << layout.name << ", eager";
      EXPECT_THAT(Train(layout, 0, job), Near(expected)) << layout.name << ", captured";
      EXPECT_THAT(Train(layout, 0b0101), Near(expected)) << layout.name << ", in turns";
    });
    if (layout.device != "cpu") continue;
    // A job of local tensors takes any layout.
    EXPECT_THAT(TroupeRun(job, layout.rows.empty() ? 3 : layout.ranks), Near(expected))
        << layout.name << ", exported";
  }
}

TEST(GraphTest, TrainingResumesFromFilesOnOtherRanks) {
  Floats losses;
  for (const int ranks : {2, 3}) {
    OnRanks(ranks, [&] {
      manual_seed(3);
      Model model;
      ASSERT_OK(model.to_global(Placement::all()));
      const Optimizer optimizer = Optimizer::adamw(model.parameters(), {.lr = 0.02});
      const Tensor ids = Batch(0, 0, {.placement = Placement::all(), .sbp = "S(0)"});
      Graph graph({.optimizer = optimizer, .zero = ranks - 1},
                  [&](const Tensor& x) { return model.Loss(x, x); });
      if (ranks == 2) {
        for (int step = 0; step < 2; ++step) ASSERT_OK(graph(ids).status());
        ASSERT_OK(save(model.state_dict(), ScratchFile("model")));
        ASSERT_OK(optimizer.save(ScratchFile("optimizer")));
      } else {
        EXPECT_THAT(ErrorOf(optimizer.load(ScratchFile("model"))), HasSubstr("lacks 'steps'"));
        ASSERT_OK(load(model.state_dict(), ScratchFile("model")));
        ASSERT_OK(optimizer.load(ScratchFile("optimizer")));
      }
      EXPECT_EQ(optimizer.steps(), 2);
      const Floats later = Values(concat(
          {reshape(model.Loss(ids, ids), {1}), reshape(graph(ids), {1}), reshape(graph(ids), {1})},
          0));
      if (ranks == 3) {
        EXPECT_THAT(later, Near(losses));
      } else if (rank() == 0) {
        losses = later;
      }
    });
  }
}

TEST(GraphTest, RecordsEveryOpAsItRunsEagerly) {
  OnRanks(2, [] {
    const Tensor x = Waves(CaseShape(), {.placement = Placement::all(), .sbp = "S(1)"});
    const Tensor weight = ones({}, {.placement = Placement::all(), .requires_grad = true});
    for (const auto& [name, op] : OpCases()) {
      Graph graph({.optimizer = Optimizer::sgd({weight}, {.lr = 0})}, [&](const Tensor& input) {
        const Tensor y = op(input);
        return Tensors{sum(y) * weight, y};
      });
      const absl::StatusOr<Tensors> outputs = graph.run({x});
      ASSERT_OK(Annotate(outputs.status(), name));
      EXPECT_THAT(Values(outputs->at(1)), Near(Values(op(x)))) << name;
    }
    Graph sampler({}, [](const Tensor& logits) { return sample(logits, 0); });
    EXPECT_EQ(Values(sampler(x)), Values(argmax(x, -1)));
  });
}

struct Tables : Module {
  Embedding& tokens = add("tokens", Embedding(kVocabulary, kWidth));
  Linear& head = add("head", Linear(kWidth, kVocabulary, {.bias = false}));
  Tensor forward(const Tensor& ids) override { return cross_entropy(head(tokens(ids)), ids); }
};

TEST(GraphTest, TiedWeightsHaveOneReductionAndOneUpdateAStep) {
  for (int ranks = 2; ranks <= 4; ++ranks) {
    OnRanks(ranks, [](CountingTransport& traffic) {
      const Tensor ids = Batch(0, 0, {.placement = Placement::all(), .sbp = "S(0)"});
      Tables apart;
      Tables tied;
      tied.head.weight = tied.tokens.weight;
      ASSERT_OK(apart.to_global(Placement::all()));
      ASSERT_OK(tied.to_global(Placement::all()));
      const Tensor& weight = tied.tokens.weight;
      const Optimizer optimizer = Optimizer::sgd(tied.parameters(), {.lr = 1, .weight_decay = 0.5});
      Graph graph({.optimizer = optimizer}, [&](const Tensor& x) { return tied(x); });
      for (const bool captured : {false, true, true}) {
        for (const Tensor& copy : apart.parameters()) ASSERT_OK(copy.assign(weight));
        apart.zero_grad();
        ASSERT_OK(apart(ids).backward());
        const Floats once =
            Values(weight * 0.5 - apart.tokens.weight.grad() - apart.head.weight.grad());
        traffic.reduced.clear();
        ASSERT_OK(captured ? graph(ids).status() : tied(ids).backward());
        ASSERT_OK(captured ? absl::OkStatus() : optimizer.step());
        // The others are of the loss, the count of labels and the norms.
        std::erase_if(traffic.reduced, [](int64_t elements) { return elements < kWidth; });
        EXPECT_THAT(traffic.reduced, ElementsAre(kVocabulary * kWidth));
        EXPECT_THAT(Values(weight), Near(once));
      }
    });
  }
}

std::vector<std::string> VariablesOf(Graph& graph) {
  const absl::StatusOr<proto::Job> job = graph.job();
  if (!job.ok()) return {ErrorOf(job)};
  std::vector<std::string> names;
  for (const proto::Variable& variable : job->variable()) {
    names.push_back(variable.name() + (variable.tied_to().empty() ? "" : "=") + variable.tied_to());
  }
  return names;
}

GraphOptions OnIds() { return {.inputs = {{"ids", {kBatch, kTime}, {DType::kI32}}}}; }

TEST(GraphTest, TiesByIdentityAndNotByValue) {
  Tables model;
  ASSERT_OK(model.head.weight.assign(model.tokens.weight));
  Graph graph(OnIds(), [&](const Tensor& ids) { return model(ids); });
  EXPECT_THAT(VariablesOf(graph), ElementsAre("tokens.weight", "head.weight"));
  const proto::Job job = graph.job().value_or(proto::Job());
  ASSERT_EQ(job.variable_size(), 2);
  EXPECT_TRUE(job.variable(0).has_init());
  EXPECT_FALSE(job.variable(1).has_init());
  model.tokens.weight = model.head.weight;
  EXPECT_THAT(VariablesOf(graph), ElementsAre("tokens.weight", "head.weight=tokens.weight"));

  const Tensor one = ones({1});
  const Tensor equal = ones({1});
  Graph loose({}, [&] { return one + equal + one; });
  EXPECT_THAT(VariablesOf(loose), ElementsAre("captured", "captured_1"));
  EXPECT_THAT(Values(loose()), ElementsAre(3));
}

TEST(GraphTest, ScopesNameAndMarkOps) {
  Model model;
  model.second.set_recompute(true);
  GraphOptions options = OnIds();
  options.name = "tiny";
  Graph graph(options, [&](const Tensor& ids) { return model.Loss(ids, ids); });
  const absl::StatusOr<proto::Job> job = graph.job();
  ASSERT_OK(job.status());
  EXPECT_EQ(job->name(), "tiny");
  std::map<std::string, bool> recomputed;
  for (const proto::Op& op : job->op()) recomputed[op.output(0)] = op.recompute();
  EXPECT_THAT(recomputed, Contains(std::pair("blocks.0.up.matmul", false)));
  EXPECT_THAT(recomputed, Contains(std::pair("blocks.1.up.matmul", true)));
  EXPECT_THAT(recomputed, Contains(std::pair("blocks.1.add_1", false)));
  EXPECT_EQ((std::ostringstream() << graph(zeros({2, 2}))).str(),
            "tensor(error: tiny: tokens: embedding: 'ids' (F32 [2, 2]) must be I32 or I64)");
}

TEST(GraphTest, TrainingEvaluationAndEagerCodeShareOneModel) {
  OnRanks(2, [] {
    Sequential model(Linear(4, 3), BatchNorm(3), Dropout(0.5));
    ASSERT_OK(model.to_global(Placement::all()));
    const Tensor weight = model.parameters()[0];
    const Tensor x = Waves({6, 4}, {.placement = Placement::all(), .sbp = "S(0)"});
    const void* memory = weight.data();
    const Optimizer optimizer = Optimizer::sgd(model.parameters(), {.lr = 0.5});
    Graph train({.optimizer = optimizer}, [&](const Tensor& y) { return mean(exp(model(y))); });
    Graph evaluate({}, [&](const Tensor& y) { return model(y); });
    Floats before;
    for (int step = 0; step < 3; ++step) {
      model.train();
      ASSERT_OK(train(x).status());
      model.eval();
      const Floats now = Values(evaluate(x));
      EXPECT_THAT(now, Near(Values(model(x))));
      EXPECT_NE(now, std::exchange(before, now));
    }
    EXPECT_EQ(weight.data(), memory);
    ASSERT_OK(weight.assign(zeros({3, 4})));
    EXPECT_THAT(Values(evaluate(x)), Near(Values(model(x))));
    ASSERT_OK(weight.place(Placement::all(), "S(0)"));
    ASSERT_OK(weight.assign(ones({3, 4})));
    EXPECT_THAT(Values(evaluate(x)), Near(Values(model(x))));
    optimizer.set_lr(0);
    ASSERT_OK(train(x).status());
    EXPECT_EQ(Values(weight), Floats(12, 1));
    EXPECT_THAT(evaluate.state_dict().value_or(StateDict()), Contains(Key("1.running_var")));
  });
}

TEST(GraphTest, BuildsOnceForEachShape) {
  int builds = 0;
  Graph graph({.name = "rows"}, [&](const Tensor& x) {
    ++builds;
    return matmul(x, ones({2, 1}));
  });
  EXPECT_THAT(ErrorOf(graph.job()), HasSubstr("it has not been called"));
  const Tensor first = graph(ones({1, 2}));
  EXPECT_THAT(Values(graph(full({2, 2}, 2))), ElementsAre(4, 4));
  EXPECT_THAT(Values(graph(full({1, 2}, 3))), ElementsAre(6));
  EXPECT_THAT(Values(first), ElementsAre(2));
  EXPECT_EQ(builds, 2);
  EXPECT_THAT(ErrorOf(graph(ones({1, 3}))), HasSubstr("rows: matmul: cannot multiply [1, 3]"));
  EXPECT_EQ(ErrorOf(graph()), "rows: build takes 1 input, but the call has 0");
}

TEST(GraphTest, AFaultLeavesTheWeightsAndTheNextCallWorks) {
  OnRanks(2, [] {
    Tables model;
    ASSERT_OK(model.to_global(Placement::all()));
    const Optimizer optimizer = Optimizer::adamw(model.parameters());
    Graph graph({.optimizer = optimizer}, [&](const Tensor& ids) { return model(ids); });
    const Floats before = Values(model.head.weight);
    const TensorOptions rows = {.placement = Placement::all(), .sbp = "S(0)"};
    EXPECT_THAT(ErrorOf(graph(from_values<int32_t>({1, 99}, {2}, rows))),
                HasSubstr("'tokens.embedding': takes ids from 0 to 63, but got 99"));
    EXPECT_EQ(Values(model.head.weight), before);
    ASSERT_OK(graph(from_values<int32_t>({1, 2}, {2}, rows)).status());
    EXPECT_EQ(optimizer.steps(), 1);

    Graph uneven({}, [](const Tensor& x) { return x * rank(); });
    EXPECT_THAT(ErrorOf(uneven(ones({2}, rows))), HasSubstr("ranks 0 and 1 built different jobs"));
  });
}

TEST(GraphTest, AFailedBuildLeavesNothingBehind) {
  Linear layer(2, 2);
  const Tensor x = ones({1, 2});
  Graph inner({}, [](const Tensor& y) { return y; });
  std::function<Tensor(const Tensor&)> after;
  Graph graph({}, [&](const Tensor& y) {
    const Scope scope({.name = "part"});
    return after(layer(y));
  });
  const std::vector<std::pair<decltype(after), std::string>> mistakes = {
      {[](const Tensor& y) { return reshape(y, {5}); }, "graph: part: reshape: cannot"},
      {[](const Tensor& y) { return y + randn({2}); }, "would draw only once"},
      {[](const Tensor& y) { return y.to_local(); }, "no value while its graph is built"},
      {[&](const Tensor& y) { return inner(y); }, "cannot be used in a build"},
      {[](const Tensor&) { return ones({1}, {.placement = Placement::all()}); },
       "first tensor is local"},
      {[](const Tensor&) { return Tensor(); }, "not defined"}};
  const auto holders = layer.weight.state().use_count();
  for (const auto& [mistake, why] : mistakes) {
    after = mistake;
    EXPECT_THAT(ErrorOf(graph(x)), HasSubstr(why));
  }
  after = [](const Tensor&) -> Tensor { throw std::runtime_error("the user's own"); };
  EXPECT_THROW(graph(x).status().IgnoreError(), std::runtime_error);
  EXPECT_EQ(layer.weight.state().use_count(), holders);
  EXPECT_EQ(Context::Current().Path(), "");
  Graph untrained({.optimizer = Optimizer::sgd({})},
                  [&](const Tensor& y) { return sum(layer(y)); });
  EXPECT_THAT(ErrorOf(untrained(x)), HasSubstr("no gradient for the optimiser's parameters"));
  after = relu;
  EXPECT_THAT(Values(graph(x)), Near(Values(relu(layer(x)))));
  EXPECT_THAT(VariablesOf(graph), ElementsAre("weight", "bias"));
}

TEST(GraphTest, ALazyTensorEndsWithItsBuild) {
  Tensor leaked;
  Graph graph({}, [&](const Tensor& x) { return leaked = relu(x); });
  ASSERT_OK(graph(ones({2})).status());
  EXPECT_TRUE(leaked.is_lazy());
  EXPECT_THAT(ErrorOf(leaked + 1),
              HasSubstr("'relu' is a lazy tensor, which has no value, and its build has ended"));
  EXPECT_THAT(ErrorOf(leaked.values<float>()), HasSubstr("lazy tensor"));
  EXPECT_THAT(ErrorOf(graph(leaked)), HasSubstr("lazy tensor"));
  Graph other({}, [&](const Tensor& x) { return x + leaked; });
  EXPECT_THAT(ErrorOf(other(ones({2}))), HasSubstr("'relu' is a lazy tensor from another build"));
}

TEST(GraphTest, TwoThreadsBuildAtOnce) {
  Linear shared(2, 2);
  std::barrier both_building(2);
  std::array<Floats, 2> results;
  const auto build = [&](int thread) {
    Graph graph({}, [&](const Tensor& x) {
      const Scope scope({.name = absl::StrCat("thread", thread)});
      both_building.arrive_and_wait();
      const Tensor y = shared(x);
      both_building.arrive_and_wait();
      return y + thread;
    });
    results[thread] = Values(graph(ones({1, 2})));
    const proto::Job job = graph.job().value_or(proto::Job());
    EXPECT_EQ(job.op_size(), 4);
    for (const proto::Op& op : job.op()) {
      EXPECT_THAT(op.output(0), testing::StartsWith(absl::StrCat("thread", thread, ".")));
    }
  };
  std::thread second(build, 1);
  build(0);
  second.join();
  for (const int thread : {0, 1}) {
    EXPECT_THAT(results[thread], Near(Values(shared(ones({1, 2})) + thread)));
  }
}

}  // namespace
}  // namespace troupe::api
