// Groups, settings that change and the weights' average, in eager steps and in graphs.

#include <set>

#include "api/graph.h"
#include "job/compile.h"
#include "job/kinds/products.h"
#include "tests/api/ranks.h"

namespace troupe::api {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

struct Training {
  explicit Training(const std::string& sbp = "B")
      : up(Parameter({5, 7}, sbp, 1)),
        down(Parameter({7, 5}, "B", 2)),
        bias(Parameter({5}, "B", 3)) {
    EXPECT_EQ(optimizer.keep_average(0.7), absl::OkStatus());
  }

  static Tensor Parameter(const Shape& shape, const std::string& sbp, float phase) {
    return Waves(shape, {.placement = Placement::all(), .sbp = sbp, .requires_grad = true}, phase);
  }
  static Tensor BatchOf(int64_t step) {
    return Waves({6, 5}, {.placement = Placement::all(), .sbp = "S(0)"}, static_cast<float>(step));
  }
  Tensor Loss(const Tensor& x) const {
    const Tensor y = matmul(tanh(matmul(x, up)), down) + bias;
    return sum(y * y);
  }

  // Every step has other settings.
  void ChangeSettings() const {
    const auto step = static_cast<double>(optimizer.steps());
    optimizer.set_lr(0.02 + 0.01 * step);
    ASSERT_OK(optimizer.set_group_lr(1, 0.1 / (1 + step)));
    ASSERT_OK(optimizer.set_weight_decay(up, 0.1 * step));
    ASSERT_OK(optimizer.set_lr_scale(down, 1 + step));
  }
  void EagerStep() const {
    ChangeSettings();
    optimizer.zero_grad();
    ASSERT_OK(Loss(BatchOf(optimizer.steps())).backward());
    ASSERT_OK(optimizer.step());
  }

  Floats WeightsAndAverages() const {
    Floats all;
    for (const Tensor& parameter : {up, down, bias}) {
      std::ranges::copy(Values(parameter), std::back_inserter(all));
      std::ranges::copy(Values(optimizer.average(parameter)), std::back_inserter(all));
    }
    return all;
  }

  Tensor up;
  Tensor down;
  Tensor bias;
  Optimizer optimizer = Optimizer::combine({Optimizer::muon({up, down}, {.clip_norm = 1}),
                                            Optimizer::adam({bias}, {.weight_decay = 0.1})});
};

Floats AfterEagerSteps(int steps) {
  const Training run;
  for (int step = 0; step < steps; ++step) run.EagerStep();
  return run.WeightsAndAverages();
}

TEST(OptimizerTest, NewSettingsTakeEffectAndCompileNothing) {
  const Tensor weight = ones({1}, {.requires_grad = true});
  const Optimizer optimizer = Optimizer::sgd({weight}, {.lr = 1});
  int builds = 0;
  Graph graph({.optimizer = optimizer}, [&](const Tensor& x) {
    ++builds;
    return sum(x * weight);
  });
  ASSERT_OK(graph(ones({1})).status());
  optimizer.set_lr(2);
  ASSERT_OK(graph(ones({1})).status());
  EXPECT_THAT(Values(weight), ElementsAre(1 - 1 - 2));
  ASSERT_OK(optimizer.set_lr_scale(weight, 3));
  ASSERT_OK(optimizer.set_weight_decay(weight, 1));
  EXPECT_EQ(graph.job().value_or(proto::Job()).variable(0).lr_scale(), 3);
  ASSERT_OK(graph(ones({1})).status());
  EXPECT_THAT(Values(weight), ElementsAre(-2 - 2 * 3 * (1 - 2)));
  optimizer.set_lr(-1);
  EXPECT_THAT(ErrorOf(graph(ones({1}))), HasSubstr("lr must be 0 or more"));
  EXPECT_EQ(builds, 1);

  optimizer.set_lr(1);
  ASSERT_OK(sum(weight * 1).backward());
  ASSERT_OK(optimizer.step());
  const Engine& engine = **Context::Current().EngineFor(Location());
  const int64_t compilations = engine.compilations();
  optimizer.set_lr(0.5);
  ASSERT_OK(optimizer.set_lr_scale(weight, 2));
  ASSERT_OK(optimizer.set_weight_decay(weight, 0));
  ASSERT_OK(optimizer.step());
  EXPECT_EQ(engine.compilations(), compilations);
  EXPECT_THAT(Values(weight), ElementsAre(4 - 3 * (1 + 4) - 1));
}

TEST(OptimizerTest, EagerStepsAndGraphsAgreeInAnyLayout) {
  const Floats expected = AfterEagerSteps(6);
  ASSERT_THAT(expected, Not(Near(AfterEagerSteps(5))));
  for (const int zero : {0, 1, 3}) {
    OnRanks(3, [&] {
      const Training run(zero == 0 ? "S(1)" : "B");
      Graph graph({.optimizer = run.optimizer, .zero = zero},
                  [&](const Tensor& x) { return run.Loss(x); });
      run.EagerStep();
      while (run.optimizer.steps() < 5) {
        run.ChangeSettings();
        ASSERT_OK(graph(run.BatchOf(run.optimizer.steps())).status());
      }
      run.EagerStep();
      EXPECT_THAT(run.WeightsAndAverages(), Near(expected));
    });
  }
}

TEST(OptimizerTest, SavesAndLoadsEveryGroupsStateAndTheAverage) {
  const std::string path = ScratchFile("groups.safetensors");
  const Training first;
  first.EagerStep();
  first.EagerStep();
  ASSERT_OK(first.optimizer.save(path));
  const Training second;
  ASSERT_OK(second.optimizer.load(path));
  ASSERT_OK(second.up.assign(first.up));
  ASSERT_OK(second.down.assign(first.down));
  ASSERT_OK(second.bias.assign(first.bias));
  second.EagerStep();
  EXPECT_EQ(second.WeightsAndAverages(), AfterEagerSteps(3));
}

TEST(OptimizerTest, TheAverageStartsAsTheWeights) {
  const Tensor weight = ones({1}, {.requires_grad = true});
  const Optimizer optimizer = Optimizer::sgd({weight}, {.lr = 4});
  Graph graph({.optimizer = optimizer}, [&](const Tensor& x) { return sum(x * weight); });
  ASSERT_OK(graph(ones({1})).status());
  EXPECT_THAT(ErrorOf(optimizer.average(weight)), HasSubstr("call keep_average first"));
  ASSERT_OK(optimizer.keep_average(0.75));
  EXPECT_THAT(Values(optimizer.average(weight)), ElementsAre(-3));
  ASSERT_OK(graph(ones({1})).status());
  EXPECT_THAT(Values(optimizer.average(weight)), ElementsAre(-7));
  ASSERT_OK(graph(ones({1})).status());
  EXPECT_THAT(Values(optimizer.average(weight)), ElementsAre(-8));
}

TEST(OptimizerTest, MuonGivesEachMatrixToOneRank) {
  OnRanks(2, [] {
    const Training run;
    Graph graph({.optimizer = run.optimizer}, [&](const Tensor& x) { return run.Loss(x); });
    ASSERT_OK(graph(run.BatchOf(0)).status());
    const absl::StatusOr<proto::Job> job = graph.job();
    ASSERT_OK(job.status());
    const absl::StatusOr<troupe::Graph> step = CompileStep({.job = *job}, 2, {});
    ASSERT_OK(step.status());
    std::multiset<std::vector<int>> owners;
    for (const Node& node : step->nodes) {
      if (node.role == Role::kUpdate && node.Is(ops::kMatmul)) {
        owners.insert(node.placement->ranks());
      }
    }
    // Three products in each of five iterations.
    EXPECT_EQ(owners.count({0}), 15);
    EXPECT_EQ(owners.count({1}), 15);
    EXPECT_EQ(owners.size(), 30);
  });
}

TEST(OptimizerTest, RefusesWhatCannotBeCombined) {
  const Tensor matrix = ones({2, 2}, {.requires_grad = true});
  const Tensor vector = ones({2}, {.requires_grad = true});
  const auto error = [](const std::vector<Optimizer>& groups) {
    return ErrorOf(Optimizer::combine(groups).step());
  };
  EXPECT_THAT(ErrorOf(Optimizer::muon({matrix, vector}).step()),
              HasSubstr("parameter 1: Muon takes only matrices"));
  EXPECT_THAT(error({}), HasSubstr("needs an optimiser"));
  EXPECT_THAT(error({Optimizer::muon({matrix}), Optimizer::sgd({matrix})}),
              HasSubstr("optimiser 1: has a parameter that an earlier one has too"));
  EXPECT_THAT(error({Optimizer::muon({matrix}, {.clip_norm = 1}),
                     Optimizer::sgd({vector}, {.clip_norm = 2})}),
              HasSubstr("has clip_norm 2"));
  EXPECT_THAT(ErrorOf(Optimizer::sgd({vector}).set_group_lr(1, 1)), HasSubstr("0 to 0, not 1"));
  EXPECT_THAT(ErrorOf(Optimizer::sgd({vector}).keep_average(1)), HasSubstr("decay"));
}

}  // namespace
}  // namespace troupe::api
