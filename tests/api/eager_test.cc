// Gradients, optimisers, modules and their files, outside graphs.

#include "api/layers.h"
#include "api/optimizer.h"
#include "api/scope.h"
#include "tests/api/op_cases.h"
#include "tests/api/ranks.h"

namespace troupe::api {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

// Weighs the elements unequally, so that no gradient cancels.
Tensor Weighed(const Tensor& y) { return sum(y * Waves(y.shape(), y.options(), 2)); }

TEST(AutogradTest, MatchesFiniteDifferences) {
  for (const auto& [name, op] : OpCases()) {
    Floats values = Values(Waves(CaseShape()));
    const Tensor x = from_values(values, CaseShape(), {.requires_grad = true});
    ASSERT_OK(Annotate(Weighed(op(x)).backward(), name));
    Floats slopes;
    constexpr float kStep = 1e-3F;
    for (float& value : values) {
      const auto at = [&](float moved) {
        const float old = std::exchange(value, moved);
        const double loss = Weighed(op(from_values(values, CaseShape()))).item().value_or(0);
        value = old;
        return loss;
      };
      slopes.push_back(static_cast<float>((at(value + kStep) - at(value - kStep)) / (2 * kStep)));
    }
    EXPECT_THAT(Values(x.grad()), Near(slopes, 2e-2F)) << name;
  }
}

TEST(AutogradTest, AGradientHasItsTensorsLayoutAndTheLocalValue) {
  const std::vector<std::tuple<std::vector<int>, Shape, std::string>> layouts = {
      {{0, 1}, {}, "S(0)"},
      {{0, 1, 2}, {}, "S(1)"},
      {{3, 1}, {}, "P"},
      {{0, 1, 2, 3}, {2, 2}, "S(1), B"}};
  OnRanks(4, [&] {
    for (const auto& [name, op] : OpCases()) {
      const Tensor local = Waves(CaseShape(), {.requires_grad = true});
      ASSERT_OK(Weighed(op(local)).backward());
      for (const auto& [ranks, mesh, sbp] : layouts) {
        const Placement placement("cpu", ranks, mesh);
        const Tensor x =
            Waves(CaseShape(), {.placement = placement, .sbp = sbp, .requires_grad = true});
        const Tensor y = op(x);
        ASSERT_OK(Annotate(Weighed(y).backward(), name));
        EXPECT_EQ(x.grad().placement(), placement);
        EXPECT_EQ(x.grad().sbp(), sbp);
        EXPECT_THAT(Values(y), Near(Values(op(local)))) << name << " as " << sbp;
        EXPECT_THAT(Values(x.grad()), Near(Values(local.grad()))) << name << " as " << sbp;
      }
    }
  });
}

TEST(AutogradTest, FollowsATensorAcrossPlacementsAndDevices) {
  SKIP_WITHOUT_EMULATOR();
  OnRanks(3, [] {
    const Tensor local = full({2}, rank() + 1, {.requires_grad = true});
    const Tensor x = from_local(local, {.placement = Placement::all(), .sbp = "S(0)"});
    const Tensor moved = x.to_global(Placement("cpu", {2})).to_global(Placement("cuda", {0, 1}));
    ASSERT_OK(sum(moved * moved).backward());
    EXPECT_THAT(Values(local.grad()), Each(2 * (rank() + 1)));

    const Tensor y =
        arange(3, {.placement = Placement("cpu", {0, 2}), .sbp = "S(0)", .requires_grad = true});
    ASSERT_OK(sum(y.to_local() * (rank() + 1)).backward());
    EXPECT_THAT(Values(y.grad()), ElementsAre(1, 1, 3));
  });
}

TEST(AutogradTest, AccumulatesAndRefusesMisuse) {
  const Tensor x = full({2}, 3, {.requires_grad = true});
  const Tensor square = x * x;
  EXPECT_THAT(ErrorOf(square.backward()), HasSubstr("needs a gradient"));
  ASSERT_OK(square.backward(ones({2})));
  ASSERT_OK(sum(x * x.detach()).backward());
  EXPECT_THAT(Values(x.grad()), Each(9));
  EXPECT_THAT(ErrorOf(sum(square).backward()), HasSubstr("an earlier backward() has freed"));

  const Tensor stale = sum(x * x);
  ASSERT_OK(x.assign(ones({2})));
  EXPECT_THAT(ErrorOf(stale.backward()), HasSubstr("that mul read has since been changed"));
  EXPECT_THAT(Values(x.grad()), Each(9));
  EXPECT_THAT(ErrorOf(ones({1}, {.dtype = DType::kI32, .requires_grad = true})),
              HasSubstr("only an F32 tensor"));
  const NoGrad untaped;
  EXPECT_THAT(ErrorOf(sum(x).backward()), HasSubstr("requires a gradient"));
}

TEST(AutogradTest, DropsALongTape) {
  const Tensor leaf = ones({1}, {.requires_grad = true});
  Tensor x = leaf;
  for (int op = 0; op < 200'000; ++op) x = -x;
  EXPECT_GT(leaf.state().use_count(), 1);
  x = {};
  EXPECT_EQ(leaf.state().use_count(), 1);
}

// The expected values are torch.optim's, with clip_grad_norm_, on the same problem.
TEST(OptimizerTest, StepsAsPyTorchDoes) {
  for (const int ranks : {1, 2}) {
    OnRanks(ranks, [] {
      for (const bool adamw : {false, true}) {
        const Tensor w = from_values<float>(
            {1, -2, 3}, {3}, {.placement = Placement::all(), .sbp = "S(0)", .requires_grad = true});
        const Optimizer optimizer =
            adamw ? Optimizer::adamw({w}, {.lr = 0.1, .weight_decay = 0.5, .clip_norm = 2})
                  : Optimizer::sgd({w, w}, {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.5});
        EXPECT_THAT(ErrorOf(optimizer.step()), HasSubstr("no parameter has a gradient"));
        for (int step = 0; step < 3; ++step) {
          optimizer.zero_grad();
          ASSERT_OK(sum(w * w).backward());
          ASSERT_OK(optimizer.step());
        }
        EXPECT_THAT(Values(w), Near(adamw ? Floats{0.573023F, -1.429586F, 2.286780F}
                                          : Floats{-0.118125F, 0.236250F, -0.354375F}));
      }
    });
  }
  const Tensor w = ones({1}, {.requires_grad = true});
  ASSERT_OK(w.backward());
  EXPECT_THAT(ErrorOf(Optimizer::sgd({w}, {.lr = -1}).step()), HasSubstr("lr must be 0 or more"));
}

struct Tied : Module {
  Linear& first = add("first", Linear(3, 3));
  Sequential& rest = add("rest", Sequential(Lambda(relu), Linear(3, 3, {.bias = false})));
  BatchNorm& norm = add("norm", BatchNorm(3));
  Tied() { dynamic_cast<Linear&>(*rest.children()[1]).weight = first.weight; }
  Tensor forward(const Tensor& x) override { return norm(rest(first(x))); }
};

TEST(ModuleTest, NamesItsTensorsAndItsErrors) {
  Tied model;
  EXPECT_THAT(model.named_parameters(), ElementsAre(Key("first.weight"), Key("first.bias"),
                                                    Key("norm.weight"), Key("norm.bias")));
  EXPECT_THAT(
      model.state_dict(),
      ElementsAre(Key("first.weight"), Key("first.bias"), Key("rest.1.weight"), Key("norm.weight"),
                  Key("norm.bias"), Key("norm.running_mean"), Key("norm.running_var")));
  const Scope scope({.name = "encoder"});
  EXPECT_THAT(ErrorOf(model.rest(ones({2, 5}))), testing::StartsWith("encoder.rest.1: matmul: "));
  EXPECT_THAT(ErrorOf(Linear(-1, 2)(ones({1}))), HasSubstr("parameter 'weight'"));
  EXPECT_THAT(ErrorOf(SelfAttention(4, 0)(ones({1, 2, 4}))), HasSubstr("a multiple of 0 heads"));
  EXPECT_NE(Values(Linear(2, 2).weight), Values(Linear(2, 2).weight));
}

TEST(ModuleTest, LayersComputeTheirDefinitions) {
  const Tensor x = Waves({2, 3, 4});
  Linear linear(4, 5);
  ASSERT_OK(linear.bias.assign(arange(5)));
  EXPECT_THAT(Values(linear(x)),
              Near(Values(einsum("abi,oi->abo", {x, linear.weight}) + arange(5))));
  const Tensor centred = x - mean(x, {-1}, true);
  const auto scaled = [](const Tensor& y) { return y * rsqrt(mean(y * y, {-1}, true) + 1e-5); };
  EXPECT_THAT(Values(LayerNorm(4)(x)), Near(Values(scaled(centred))));
  EXPECT_THAT(Values(RMSNorm(4)(x)), Near(Values(scaled(x))));
  Embedding table(3, 4);
  EXPECT_EQ(Values(table(full({1}, 2, {DType::kI64}))), Values(slice(table.weight, 0, 2, 3)));

  Conv2d convolution(2, 3, {3, 4});
  ASSERT_OK(convolution.bias.assign(arange(3)));
  EXPECT_THAT(Values(convolution(reshape(x, {1, 2, 3, 4}))),
              Near(Values(sum(convolution.weight * x, {1, 2, 3}) + arange(3))));

  SelfAttention layer(4, 2, {.causal = true});
  const auto heads = [&](Linear& projection) { return reshape(projection(x), {2, 3, 2, 2}); };
  const Tensor scores = einsum("bqhw,bkhw->bhqk", {heads(layer.q), heads(layer.k)}) / std::sqrt(2);
  const Tensor weights =
      softmax(where(less_equal(arange(3), reshape(arange(3), {3, 1})), scores, -1e9));
  const Tensor mixed = reshape(einsum("bhqk,bkhw->bqhw", {weights, heads(layer.v)}), {2, 3, 4});
  EXPECT_THAT(Values(layer(x)), Near(Values(layer.out(mixed))));
}

TEST(ModuleTest, TrainAndEvalModes) {
  OnRanks(2, [] {
    Sequential model;
    BatchNorm& norm = model.append(BatchNorm(1, {.eps = 0, .momentum = 1}));
    Dropout& drop = model.append(Dropout(0.5));
    ASSERT_OK(model.to_global(Placement::all()));
    const Tensor x =
        from_values<float>({1, 1, 1, 5}, {4, 1}, {.placement = Placement::all(), .sbp = "S(0)"});
    const Tensor many = ones({64}, x.options());
    ASSERT_OK(model(x).status());
    EXPECT_THAT(Values(norm.running_mean), Near({2}));
    EXPECT_THAT(Values(norm.running_var), Near({4}));
    EXPECT_THAT(Values(drop(many)), Each(testing::AnyOf(0, 2)));
    EXPECT_NE(Values(drop(many)), Values(drop(many)));
    model.eval();
    EXPECT_FALSE(drop.is_training());
    EXPECT_THAT(Values(model(x * 2)), Near({0, 0, 0, 4}));
    EXPECT_THAT(Values(norm.running_mean), Near({2}));
  });
}

TEST(StateDictTest, PassesBetweenLayoutsThroughAFile) {
  const std::string path = ScratchFile("tied.safetensors");
  Floats expected;
  OnRanks(3, [&] {
    Tied model;
    ASSERT_OK(model(Waves({4, 3})).status());
    ASSERT_OK(model.to_global(Placement("cpu", {2, 1})));
    ASSERT_OK(model.first.weight.place(Placement("cpu", {2, 1}), "S(1)"));
    ASSERT_OK(save(model.state_dict(), path));
    model.eval();
    const Floats values = Values(model(Waves({4, 3}, model.first.bias.options())));
    if (rank() == 0) expected = values;
    EXPECT_THAT(ErrorOf(save(model.state_dict(), path + "/no/folder")), HasSubstr("no/folder"));
  });
  for (const int ranks : {1, 4}) {
    OnRanks(ranks, [&] {
      manual_seed(5);
      Tied model;
      model.eval();
      ASSERT_OK(model.to_global(Placement::all()));
      ASSERT_OK(model.first.weight.place(Placement::all(), "S(0)"));
      const void* memory = model.first.weight.data();
      ASSERT_OK(load(model.state_dict(), path));
      EXPECT_EQ(model.first.weight.data(), memory);
      EXPECT_THAT(Values(model(Waves({4, 3}, {.placement = Placement::all()}))), Near(expected));
    });
  }

  const Tensor bias = ones({3});
  EXPECT_THAT(ErrorOf(load({{"first.bias", bias}}, path)), HasSubstr("holds first.weight"));
  EXPECT_THAT(ErrorOf(load({{"other", bias}}, path)), HasSubstr("lacks 'other'"));
  EXPECT_THAT(ErrorOf(load({{"first.bias", bias}, {"norm.bias", ones({2})}}, path, false)),
              HasSubstr("'norm.bias' has shape [3]"));
  EXPECT_THAT(Values(bias), Each(1));
  ASSERT_OK(load({{"first.bias", bias}, {"other", ones({2})}}, path, false));
  EXPECT_THAT(Values(bias), Each(0));
}

}  // namespace
}  // namespace troupe::api
