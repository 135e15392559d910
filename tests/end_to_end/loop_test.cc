#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "runtime/drivers/generate.h"
#include "tests/actor/allocation_counter.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

// A loop op, after its first output. Its states are `states`, then a counter that runs up to the
// tensor `trips`, and its body makes `next` of them.
std::string LoopOf(const std::vector<std::string>& states, const std::string& trips, TestJob body,
                   const std::vector<std::string>& next, int limit = 6) {
  const auto list = [](std::vector<std::string> names, const std::string& last) {
    names.push_back(last);
    return absl::StrCat("[\"", absl::StrJoin(names, "\", \""), "\"]");
  };
  body.Op("add {}", {"i", body.Op("constant { dtype: I64 value: 1 }", {}, "", "one")}, "", "j");
  return absl::StrCat("while_loop { max_iterations: ", limit,
                      " condition { input: ", list(states, "i"),
                      R"( output: "more" op { output: "more" input: ["i", ")", trips,
                      R"("] less {} } } body { input: )", list(states, "i"),
                      " output: ", list(next, "j"), body.text, "} }");
}

std::string Zero(TestJob& job) { return job.Op("constant { dtype: I64 }", {}); }

// (a, b) becomes (b, tanh(a w + b)), and `total` adds up the means of b.
std::vector<std::string> Recur(TestJob& job, const std::vector<std::string>& state) {
  const std::string product = job.Op("matmul {}", {state[0], "w"});
  return {state[1], job.Op("tanh {}", {job.Op("add {}", {product, state[1]})}),
          job.Op("add {}", {state[2], job.Op("mean {}", {state[1]})})};
}

// One step for each trip count, as a loop; or the first count, unrolled.
TestJob Recurrent(const std::vector<double>& trips, bool unrolled, const std::string& train = "",
                  const std::string& sbp = "B") {
  std::mt19937 random(4);
  TestJob job;
  job.Variable("w", Uniform({4, 4}, random), WithSbp(sbp));
  // Every batch is the same, and holds its trip count in its first row.
  const TestTensor batch = Uniform({8, 4}, random);
  TestTensor rows{{8 * std::ssize(trips), 4}};
  TestTensor counts{{8 * std::ssize(trips)}, {}, DType::kI64};
  for (const double count : trips) {
    rows.values.insert(rows.values.end(), batch.values.begin(), batch.values.end());
    counts.values.insert(counts.values.end(), {count, 0, 0, 0, 0, 0, 0, 0});
  }
  const std::string count = job.Op("sum {}", {job.Input("counts", counts, 8)});
  const std::string start = job.Op("matmul {}", {job.Input("x", rows, 8), "w"});
  std::vector<std::string> state = {start, start, job.Op("constant { value: 2 }", {})};
  if (unrolled) {
    for (int trip = 0; trip < trips[0]; ++trip) state = Recur(job, state);
  } else {
    TestJob body;
    const std::vector<std::string> next = Recur(body, {"a", "b", "total"});
    state.push_back(Zero(job));
    job.Op(R"(output: ["b_end", "total_end", "trips"] )" +
               LoopOf({"a", "b", "total"}, count, body, next),
           state, "", "a_end");
    state = {"a_end", "b_end", "total_end"};
  }
  const std::string loss =
      job.Op("add {}", {job.Op("mean {}", {job.Op("mul {}", {state[0], state[1]})}), state[2]});
  if (train != "none")
    job.Train(loss, absl::StrCat("steps: ", trips.size(), " sgd { lr: 0.1 } ", train));
  job.Output(job.Op("identity {}", {state[1]}, "", "result"));
  return job;
}

RunResult Unrolled(const std::vector<double>& trips) {
  RunResult all;
  for (const double count : trips) {
    TestJob job = Recurrent({count}, true);
    if (!all.weights.empty()) job.weights = all.weights;
    RunResult step = RunJob(job, 1).value();
    step.losses.insert(step.losses.begin(), all.losses.begin(), all.losses.end());
    all = step;
  }
  return all;
}

TEST(Loop, MatchesItsUnrolledFormAsTripCountsChange) {
  const std::vector<double> trips = {3, 0, 1, 5};
  const RunResult wanted = Unrolled(trips);
  const auto expect_alike = [&](const TestJob& job, int ranks, const RunSettings& settings) {
    const absl::StatusOr<RunResult> result = RunJob(job, ranks, settings);
    ASSERT_TRUE(result.ok()) << result.status();
    EXPECT_EQ(Difference(*result, wanted), "") << settings.layout;
  };
  expect_alike(Recurrent(trips, false), 1, {});
  expect_alike(Recurrent(trips, false, "zero: 3"), 3,
               {.layout = "data=3", .communication_thread = true});
  expect_alike(Recurrent(trips, false, "", "S(0)"), 3, {});
  expect_alike(Recurrent(trips, false, "micro_batches: 2"), 2,
               {.layout = "data=2", .recompute = true});
}

TEST(Loop, KeepsMicroBatchesInFlightApart) {
  // The loop is on the first of two stages, and so runs forward twice before it runs backward.
  const std::vector<double> trips = {3, 0, 1, 5};
  TestJob job = Recurrent(trips, false, "micro_batches: 4");
  job.text.insert(job.text.find(" mul {}") + 1, R"(placement: "second" )");
  job.text += R"(placement { name: "first" ranks: [0, 1] } placement { name: "second" ranks: 2 })";
  job.text.insert(job.text.find("name: \"x\""), WithSbp("S(0)"));
  EXPECT_EQ(Difference(RunJob(job, 3, {.communication_thread = true}).value(), Unrolled(trips)),
            "");
}

TEST(Loop, BelongsToItsOwnJob) {
  const auto run = [](const std::vector<double>& trips) {
    return Difference(RunJob(Recurrent(trips, false), 2, {.layout = "data=2"}).value(),
                      Unrolled(trips));
  };
  std::future<std::string> other =
      std::async(std::launch::async, run, std::vector<double>{5, 1, 0, 3, 6, 6});
  EXPECT_EQ(run({3, 0, 1, 5, 2, 4}), "");
  EXPECT_EQ(other.get(), "");
}

TEST(Loop, ReducesACapturedGradientOnce) {
  int reductions = 0;
  int others = 0;
  for (const proto::Collective& collective :
       CollectivesOf(ForecastOf(Recurrent({3}, false), 2, "data=2")->plans[0])) {
    reductions += collective.gradients_size();
    if (collective.gradients().empty() && collective.bytes() > 8) ++others;
  }
  EXPECT_EQ(reductions, 1);
  EXPECT_EQ(others, 0);
}

TEST(Loop, Nests) {
  // The inner loop runs as often as the outer one has so far: 0, 1 and then 2 times.
  std::mt19937 random(5);
  TestJob inner;
  const std::string step = inner.Op("tanh {}", {inner.Op("matmul {}", {"h", "w"})});
  TestJob outer;
  outer.Op("identity {}", {"i"}, "", "so_far");
  outer.Op("output: \"count\" " + LoopOf({"h"}, "so_far", inner, {step}), {"g", Zero(outer)}, "",
           "inner");
  const std::string next = outer.Op("add {}", {"inner", "g"});

  TestJob looped;
  looped.Variable("w", Uniform({4, 4}, random), WithSbp("S(1)"));
  looped.Variable("x", Uniform({5, 4}, random), WithSbp("S(0)"));
  TestJob flat = looped;
  const std::string three = looped.Op("constant { dtype: I64 value: 3 }", {}, "", "three");
  looped.Op("output: \"count\" " + LoopOf({"g"}, three, outer, {next}), {"x", Zero(looped)}, "",
            "y");
  looped.Train(looped.Op("mean {}", {"y"}));
  std::string g = "x";
  for (int trips = 0; trips < 3; ++trips) {
    std::string h = g;
    for (int trip = 0; trip < trips; ++trip)
      h = flat.Op("tanh {}", {flat.Op("matmul {}", {h, "w"})});
    g = flat.Op("add {}", {h, g});
  }
  flat.Train(flat.Op("mean {}", {g}));
  EXPECT_EQ(Difference(RunJob(looped, 3).value(), RunJob(flat, 1).value()), "");
}

TEST(Loop, DrawsANewMaskEachIterationAndTheSameBackward) {
  TestJob body;
  const std::string next = body.Op("add {}", {"h", body.Op("dropout { rate: 0.5 }", {"w"})});
  TestJob job;
  job.Variable("w", {{64}, std::vector<double>(64, 1)}, WithSbp("S(0)"));
  const std::string two = job.Op("constant { dtype: I64 value: 2 }", {}, "", "two");
  job.Output(job.Op("output: \"count\" " + LoopOf({"h"}, two, body, {next}),
                    {job.Op("constant { shape: 64 }", {}), Zero(job)}, "", "y"));
  job.Train(job.Op("sum {}", {"y"}));
  RunResult result = RunJob(job, 2).value();
  EXPECT_THAT(result.outputs["y"].values, testing::IsSupersetOf({0.0, 2.0, 4.0}));
  for (int index = 0; index < 64; ++index)
    EXPECT_EQ(result.weights["w"].values[index], 1 - result.outputs["y"].values[index]);
}

TEST(Loop, FailsPastMaxIterations) {
  EXPECT_THAT(RunJob(Recurrent({6, 7}, false), 2).status().message(),
              testing::ContainsRegex("step 2: .*while_loop 'a_end'.*max_iterations, which is 6"));
}

TEST(Loop, AllocatesNothingInItsSteadyState) {
  TestJob body;
  const std::string next =
      body.Op("tanh {}", {body.Op("add {}", {"h", body.Op("mean {}", {"h"})})});
  TestJob job;
  const std::string trips =
      job.Op("sum {}", {job.Input("counts", {{4}, {3, 0, 1, 500}, DType::kI64}, 1)}, "", "trips");
  job.Variable("x", {{3}, {1, 2, 3}}, WithSbp("S(0)"));
  job.Output(job.Op("output: \"count\" " + LoopOf({"h"}, trips, body, {next}, 500),
                    {"x", Zero(job)}, "", "y"));
  std::vector<int64_t> counts;
  counts.reserve(100);
  const auto note = [&](int rank, const std::string& actor) {
    if (rank == 0 && actor == "begin step") counts.push_back(AllocationCount());
  };
  ASSERT_TRUE(RunJob(job, 2, {.steps = 10, .before_firing = note}).ok());
  ASSERT_EQ(counts.size(), 10);
  EXPECT_EQ(counts[9] - counts[2], 0);
}

std::vector<int64_t> Generated(const TestJob& job, int ranks, const Sampling& sampling,
                               int64_t count) {
  const ScratchFolder folder;
  job.WriteTo(folder.path());
  const JobFile file = LaidOut(job, ranks, {.layout = "tensor=-1"}).value();
  proto::RunOptions options;
  options.set_load(folder / "start.safetensors");
  std::vector<std::vector<int64_t>> tokens(ranks);
  const absl::Status status = RunOnThreads(ranks, [&](Transport& host) {
    const absl::StatusOr<std::vector<int64_t>> drawn =
        Generate(file, options, sampling, {3, 1}, count, {}, host);
    if (drawn.ok()) tokens[host.rank()] = *drawn;
    return drawn.status();
  });
  EXPECT_TRUE(status.ok()) << status;
  EXPECT_THAT(tokens, testing::Each(tokens[0]));
  return tokens[0];
}

TEST(Generation, WithItsCacheEqualsRunningEachWholePrefix) {
  const GptShape shape{.batch = 1, .time = 12, .dropout = 0.5};
  TestJob whole = Gpt(shape);
  whole.Output("logits");
  std::vector<int64_t> tokens = {3, 1};
  size_t window = 0;
  for (int count = 0; count < 20; ++count) {
    if (tokens.size() - window > shape.time) window = tokens.size() - shape.time / 2;
    std::copy(tokens.begin() + window, tokens.end(), whole.data["ids"].values.begin());
    const std::vector<double> logits = RunJob(whole, 1).value().outputs["logits"].values;
    const auto row = std::span(logits).subspan((tokens.size() - window - 1) * shape.vocabulary,
                                               shape.vocabulary);
    tokens.push_back(std::ranges::max_element(row) - row.begin());
  }
  tokens.erase(tokens.begin(), tokens.begin() + 2);
  EXPECT_LT(std::ranges::count(tokens, tokens.back()), 15)
      << "the model should not just repeat itself";
  for (const int ranks : {1, 2})
    EXPECT_EQ(Generated(Trained(Gpt(shape)), ranks, {.temperature = 0}, 20), tokens);
}

TEST(Generation, DrawsByItsSeedAlone) {
  const TestJob job = Trained(Gpt());
  const std::vector<int64_t> drawn = Generated(job, 1, {.vocabulary = 20, .seed = 1}, 40);
  EXPECT_EQ(Generated(job, 2, {.vocabulary = 20, .seed = 1}, 40), drawn);
  EXPECT_NE(Generated(job, 1, {.vocabulary = 20, .seed = 2}, 40), drawn);
  EXPECT_THAT(drawn, testing::Each(testing::Lt(20)));
  EXPECT_EQ(Generated(job, 1, {.top_k = 1}, 10), Generated(job, 1, {.temperature = 0}, 10));
}

}  // namespace
}  // namespace troupe
