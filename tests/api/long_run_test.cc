// What a graph offers a long run: checkpoints, traces and the watch on gradients.

#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "api/graph.h"
#include "inspect/trace_file.h"
#include "tests/api/language_model.h"
#include "tests/api/ranks.h"

namespace troupe::api {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::set<std::string> CheckpointsIn(const std::string& folder) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.is_directory()) names.insert(entry.path().filename());
  }
  return names;
}

// A language model with dropout, trained with data parallelism on all ranks.
struct Training {
  explicit Training(int zero = 0)
      : graph({.optimizer = optimizer,
               .zero = zero,
               .inputs = {{.file = "text", .format = "tokens { format: BYTES }"},
                          {.file = "text", .format = "tokens { format: BYTES next: true }"}},
               .steps = 6,
               .notify = [this](const std::string& notice) { notices += notice + "\n"; }},
              [this](const Tensor& ids, const Tensor& labels) { return model.Loss(ids, labels); }) {
    manual_seed(3);
    EXPECT_EQ(model.to_global(Placement::all()), absl::OkStatus());
  }

  static Tensors BatchOf(int64_t step) {
    const TensorOptions rows = {.placement = Placement::all(), .sbp = "S(0)"};
    return {Batch(step, 0, rows), Batch(step, 1, rows)};
  }

  Floats Until(int64_t last) {
    Floats losses;
    for (int64_t step = optimizer.steps(); step < last; ++step) {
      const Tensors batch = BatchOf(step);
      std::ranges::copy(Values(graph(batch[0], batch[1])), std::back_inserter(losses));
    }
    return losses;
  }

  Model model;
  Optimizer optimizer = Optimizer::adamw(model.parameters(), {.lr = 0.02});
  std::string notices;
  Graph graph;
};

TEST(GraphCheckpointTest, ResumesFromAPeriodicCheckpointInAnotherLayout) {
  const Floats expected = Training().Until(6);
  ASSERT_EQ(expected.size(), 6);
  const Floats rest(expected.begin() + 4, expected.end());
  const std::string folder = ScratchFile("periodic");
  OnRanks(2, [&] {
    Training run(1);
    ASSERT_EQ(run.graph.resume({folder, 2}, run.BatchOf(0)).value_or(-1), 0);
    run.Until(3);
    // Moving a weight away and back makes a new plan, which the next checkpoint must follow.
    const Tensor weight = run.model.parameters()[0];
    ASSERT_OK(weight.place(Placement::all(), "S(0)"));
    ASSERT_OK(weight.place(Placement::all(), "B"));
    run.Until(5);
  });
  ASSERT_THAT(CheckpointsIn(folder), ElementsAre("step-000000002", "step-000000004"));
  const std::string copy = ScratchFile("periodic copy");
  std::filesystem::copy(folder, copy, std::filesystem::copy_options::recursive);

  const std::string job = ScratchFile("resumed.txtpb");
  OnRanks(3, [&] {
    Training run(3);
    ASSERT_EQ(run.graph.resume({.dir = folder, .keep = 2}, run.BatchOf(0)).value_or(-1), 4);
    EXPECT_EQ(run.notices.find("resuming after step 4") != std::string::npos, rank() == 0);
    // Eager code goes on from there too, with that step's dropout masks.
    const Tensors batch = run.BatchOf(4);
    EXPECT_THAT(Values(run.model.Loss(batch[0], batch[1])), Near({rest[0]}));
    EXPECT_THAT(run.Until(6), Near(rest));
    ASSERT_OK(run.graph.checkpoint());
    EXPECT_THAT(CheckpointsIn(folder), ElementsAre("step-000000004", "step-000000006"));
    if (rank() == 0) std::ofstream(job) << run.graph.job_text().value_or("");
  });
  EXPECT_THAT(TroupeRun(job, 3, {"--checkpoint_dir=" + copy}), Near(rest));
}

TEST(GraphCheckpointTest, RefusesWhatWouldLoseWork) {
  const std::string folder = ScratchFile("guarded");
  const Tensor short_rows = ones({1}, {.requires_grad = true});
  const Tensor long_rows = ones({1}, {.requires_grad = true});
  const GraphOptions options = {.optimizer = Optimizer::sgd({short_rows, long_rows})};
  const auto loss = [&](const Tensor& x) {
    return sum(x * (x.size(0) == 1 ? short_rows : long_rows));
  };
  {
    Graph graph(options, loss);
    EXPECT_THAT(ErrorOf(graph.checkpoint()), HasSubstr("call resume first"));
    EXPECT_THAT(ErrorOf(graph.resume({}, {ones({1})})), HasSubstr("need a `dir`"));
    EXPECT_THAT(ErrorOf(graph.resume({folder}, {})), HasSubstr("but resume has 0"));
    ASSERT_OK(graph.resume({folder}, {ones({1})}).status());
    EXPECT_THAT(ErrorOf(graph(ones({2}))), HasSubstr("checkpoints would lack 'captured'"));
    ASSERT_OK(graph(ones({1})).status());
    ASSERT_OK(graph.checkpoint());
    ASSERT_OK(graph.checkpoint());
    ASSERT_OK(short_rows.assign(zeros({1})));
    EXPECT_THAT(ErrorOf(graph.checkpoint()), HasSubstr("a tensor has changed since"));
    options.optimizer->set_lr(1);
    EXPECT_THAT(ErrorOf(graph.checkpoint()), HasSubstr("a tensor has changed since"));
  }
  Training other;
  EXPECT_THAT(ErrorOf(other.graph.resume({folder}, other.BatchOf(0))),
              HasSubstr("belongs to another model"));
  Graph untrained({}, loss);
  EXPECT_THAT(ErrorOf(untrained.resume({folder}, {ones({1})})), HasSubstr("need an optimiser"));
}

TEST(GraphTraceTest, HasEachStepBetweenItsEndsOnce) {
  const std::string path = ScratchFile("graph.json");
  OnRanks(2, [&] {
    Training run;
    run.Until(2);
    EXPECT_THAT(ErrorOf(run.graph.finish_trace()), HasSubstr("no trace has been started"));
    ASSERT_OK(run.graph.start_trace({ScratchFile("missing/graph.json")}));
    EXPECT_THAT(ErrorOf(run.graph.run(run.BatchOf(2))), HasSubstr("missing/graph.json"));

    ASSERT_OK(run.graph.start_trace({.path = path, .ops = true}));
    run.Until(3);
    const Tensors batch = run.BatchOf(3);
    EXPECT_THAT(ErrorOf(run.graph(batch[0] + 100, batch[1])), HasSubstr("takes ids"));
    run.Until(4);
    const Tensor fewer = zeros({2, kTime}, batch[0].options());
    ASSERT_OK(run.graph(fewer, fewer).status());
    ASSERT_OK(run.graph.finish_trace());
    EXPECT_EQ(run.notices.find("lacks 1 of the calls") != std::string::npos, rank() == 0);
    run.Until(6);
  });
  const absl::StatusOr<inspect::Timeline> timeline = inspect::ReadTrace(path);
  ASSERT_OK(timeline.status());
  ASSERT_EQ(timeline->size(), 2);
  for (const inspect::RankTimeline& of_rank : *timeline) {
    std::map<int64_t, size_t> firings;
    for (const inspect::Span& span : of_rank.firings) ++firings[span.step];
    const size_t actors = of_rank.actors.size();
    EXPECT_THAT(firings, ElementsAre(std::pair(3, actors), std::pair(4, actors)));
    std::set<std::string> kinds;
    for (const inspect::Span& span : of_rank.ops) kinds.insert(of_rank.OpOf(span).kind);
    EXPECT_THAT(kinds, testing::IsSupersetOf({"all_reduce", "matmul"}));
  }
}

TEST(GraphWatchTest, ReportsSkippedUpdatesAndFailsAtTheLimit) {
  for (const int limit : {0, 2}) {
    Linear layer(2, 1, {.bias = false});
    ASSERT_OK(layer.weight.assign(ones({1, 2})));
    std::vector<std::string> notices;
    Graph graph({.optimizer = Optimizer::sgd(layer.parameters(), {.lr = 1}),
                 .most_skipped_steps = limit,
                 .notify = [&](const std::string& notice) { notices.push_back(notice); }},
                [&](const Tensor& x) { return sum(layer(x)); });
    const Tensor good = from_values<float>({3, 4}, {1, 2});
    EXPECT_EQ(graph.gradient_norm(), std::nullopt);
    ASSERT_OK(graph(good).status());
    EXPECT_EQ(graph.gradient_norm(), 5);
    EXPECT_THAT(notices, IsEmpty());

    ASSERT_OK(graph(full({1, 2}, NAN)).status());
    EXPECT_THAT(notices,
                ElementsAre("step 2: skipped the update, because the gradient of 'weight' is NaN"));
    // Another shape has another plan, but the count goes on.
    const absl::Status second = graph(full({2, 2}, NAN)).status();
    EXPECT_EQ(second.ok(), limit == 0);
    if (limit > 0) {
      EXPECT_THAT(ErrorOf(second), HasSubstr("skipped 2 updates in a row (most_skipped_steps)"));
    }
    EXPECT_THAT(Values(layer.weight), ElementsAre(-2, -3));
    ASSERT_OK(graph(good).status());
    EXPECT_THAT(Values(layer.weight), ElementsAre(-5, -7));
    ASSERT_OK(graph(full({1, 2}, NAN)).status());
  }
}

}  // namespace
}  // namespace troupe::api
