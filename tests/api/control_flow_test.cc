#include "api/control_flow.h"

#include "api/graph.h"
#include "api/layers.h"
#include "api/scope.h"
#include "tests/api/ranks.h"

namespace troupe::api {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Tensor Below100(const Tensors& state) { return less(sum(state[0]), 100); }
Tensors Doubled(const Tensors& state) { return {state[0] * 2}; }

TEST(WhileLoopTest, RunsAsOftenAsTheDataSays) {
  int builds = 0;
  const auto doublings = [&](const Tensor& x) {
    ++builds;
    const auto body = [](const Tensors& state) { return Tensors{state[0] * 2, state[1] + 1}; };
    return while_loop(Below100, body, {x, zeros({}, {DType::kI32})}, 10);
  };
  Graph graph({}, doublings);
  for (const auto& [first, last, count] : {std::tuple(3, 192, 6), {60, 120, 1}, {100, 100, 0}}) {
    const Tensor x = full({1}, first);
    const absl::StatusOr<Tensors> captured = graph.run({x});
    ASSERT_OK(captured.status());
    for (const Tensors& result : {*captured, doublings(x)}) {
      EXPECT_THAT(Values(result[0]), ElementsAre(last));
      EXPECT_THAT(Values(result[1]), ElementsAre(count));
    }
  }
  EXPECT_EQ(builds, 1 + 3);
  const std::string runaway = "its condition still holds after max_iterations, which is 10";
  EXPECT_THAT(ErrorOf(graph(zeros({1}))), HasSubstr(runaway));
  EXPECT_THAT(ErrorOf(doublings(zeros({1}))[1]), HasSubstr(runaway));
  EXPECT_THAT(Values(graph(ones({1}))), ElementsAre(128));
}

// A recurrent cell in two nested loops, with dropout inside them and after them.
Floats TrainRecurrent(bool captured, bool recompute) {
  manual_seed(5);
  Linear cell(4, 4);
  EXPECT_EQ(cell.to_global(Placement::all()), absl::OkStatus());
  const auto repeat = [](const Tensor& x, int times,
                         const std::function<Tensor(const Tensor&)>& f) {
    return while_loop([&](const Tensors& state) { return less(state[1], times); },
                      [&](const Tensors& state) { return Tensors{f(state[0]), state[1] + 1}; },
                      {x, zeros({}, x.options(DType::kI32))}, 3)[0];
  };
  const auto loss_of = [&](const Tensor& x) {
    const Tensor shifted = x + 1;
    const auto inner = [&](const Tensor& h) { return dropout(tanh(cell(h) + shifted), 0.25); };
    const auto outer = [&](const Tensor& h) { return dropout(repeat(h, 2, inner) + h, 0.25); };
    const Scope scope({.recompute = recompute});
    const Tensor y = dropout(repeat(x, 3, outer), 0.25);
    return mean(y * y);
  };
  const Optimizer optimizer = Optimizer::sgd(cell.parameters(), {.lr = 0.1});
  Graph graph({.optimizer = optimizer}, loss_of);
  const Tensor x = Waves({6, 4}, {.placement = Placement::all(), .sbp = "S(0)"});
  Floats seen;
  for (int step = 0; step < 3; ++step) {
    const Tensor loss = captured ? graph(x) : loss_of(x);
    if (!captured) {
      EXPECT_EQ(loss.backward(), absl::OkStatus());
      EXPECT_EQ(optimizer.step(), absl::OkStatus());
      optimizer.zero_grad();
    }
    std::ranges::copy(Values(loss), std::back_inserter(seen));
  }
  std::ranges::copy(Values(cell.weight), std::back_inserter(seen));
  return seen;
}

TEST(WhileLoopTest, TrainsAlikeEagerlyAndCaptured) {
  const Floats expected = TrainRecurrent(false, false);
  ASSERT_EQ(expected.size(), 3 + 16);
  for (const int ranks : {1, 2}) {
    OnRanks(ranks, [&] {
      EXPECT_THAT(TrainRecurrent(false, false), Near(expected));
      EXPECT_THAT(TrainRecurrent(true, false), Near(expected));
      EXPECT_THAT(TrainRecurrent(true, true), Near(expected));
    });
  }
}

TEST(WhileLoopTest, TheFirstRanksConditionCountsForAll) {
  OnRanks(2, [] {
    const Tensor x = from_local(full({1}, rank() == 0 ? 30 : 60), {.placement = Placement::all()});
    EXPECT_THAT(Values(while_loop(Below100, Doubled, {x}, 9)[0].to_local()),
                ElementsAre(rank() == 0 ? 120 : 240));
  });
}

TEST(WhileLoopTest, RefusesMistakesEagerlyAndInABuild) {
  struct Mistake {
    LoopCondition condition;
    LoopBody body;
    std::string why;
    int64_t max_iterations = 9;
  };
  const std::vector<Mistake> mistakes = {
      {[](const Tensors& state) { return state[0]; }, Doubled,
       "while_loop: the condition must give one BOOL element, not F32 [2]"},
      {Below100, [](const Tensors&) { return Tensors(); },
       "while_loop: the body must give 1 tensors, one for each state, but gives 0"},
      {Below100, [](const Tensors& state) { return Tensors{sum(state[0])}; },
       "while_loop: the body turns state 0 from F32 [2] into F32 [], but a state must keep its "
       "type"},
      {Below100, [](const Tensors&) { return Tensors(1); },
       "while_loop: the tensor is not defined"},
      {Below100, nullptr, "while_loop: needs a condition and a body"},
      {Below100, Doubled, "while_loop: max_iterations must be 1 or more", 0}};
  for (const Mistake& mistake : mistakes) {
    const auto loop = [&](const Tensor& x) {
      const Scope scope({.name = "part"});
      return while_loop(mistake.condition, mistake.body, {x}, mistake.max_iterations)[0];
    };
    EXPECT_EQ(ErrorOf(loop(ones({2}))), "part: " + mistake.why);
    EXPECT_EQ(ErrorOf(Graph({}, loop)(ones({2}))), "graph: part: " + mistake.why);
  }
  EXPECT_THAT(ErrorOf(while_loop(Below100, Doubled, {}, 9)[0]), HasSubstr("needs a state"));
}

TEST(WhileLoopTest, ABlocksTensorsStayInIt) {
  Graph leaks({}, [](const Tensor& x) {
    Tensor leaked;
    const auto body = [&](const Tensors& state) { return Tensors{leaked = state[0] * 2}; };
    return while_loop(Below100, body, {x}, 9)[0] + leaked;
  });
  EXPECT_THAT(ErrorOf(leaks(ones({2}))), HasSubstr("'body/mul' was made inside a while_loop"));

  Graph hides({.inputs = {{"body/state"}}}, [](const Tensor& x) {
    return while_loop(
        Below100, [&](const Tensors& state) { return Tensors{state[0] + x}; }, {x}, 99);
  });
  EXPECT_THAT(ErrorOf(hides(ones({2}))), HasSubstr("cannot read 'body/state'"));
}

}  // namespace
}  // namespace troupe::api
