// Saving and resuming, and skipped updates, with ranks as threads.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <string>
#include <thread>

#include "absl/strings/str_replace.h"
#include "comm/thread_transport.h"
#include "runtime/checkpoint/export.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/drivers/run.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

TestJob Noisy(const std::string& more = "") {
  return Trained(Gpt({.layers = 1, .dropout = 0.1}), "shuffle: true " + more);
}

TestJob Edited(TestJob job, const std::string& from, const std::string& to) {
  EXPECT_THAT(job.text, HasSubstr(from));
  absl::StrReplaceAll({{from, to}}, &job.text);
  return job;
}

std::string WeightsDiffer(const TestTensors& got, const TestTensors& wanted, double tolerance = 0) {
  return Difference(RunResult{.weights = got}, RunResult{.weights = wanted}, tolerance);
}

class Checkpoint : public testing::Test {
 protected:
  absl::StatusOr<RunResult> Run(const TestJob& job, int ranks, int64_t steps,
                                RunSettings settings = {}) {
    notices_.str("");
    settings.steps = steps;
    settings.adjust = [&](proto::RunOptions& options, Process& process) {
      options.set_checkpoint_dir(store_);
      options.set_checkpoint_every(every_);
      options.set_metrics(folder_ / "metrics");
      process.notices = &notices_;
      process.stop = &stop_;
    };
    return RunJob(job, ranks, settings);
  }

  std::string Refused(const TestJob& job, int64_t steps = 9) {
    const absl::Status status = Run(job, 2, steps, data_).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    return std::string(status.message());
  }

  std::set<std::string> Entries() const {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(store_)) names.insert(entry.path().filename());
    names.erase("lock");
    return names;
  }

  static void FlipLastByte(const fs::path& path) {
    std::string bytes = ReadText(path);
    bytes.back() ^= 1;
    std::ofstream(path) << bytes;
  }

  const ScratchFolder folder_;
  const fs::path store_ = folder_ / "new/store";
  const RunSettings data_ = {.layout = "data=-1"};
  int64_t every_ = 0;
  std::atomic<bool> stop_ = false;
  std::ostringstream notices_;
};

TEST_F(Checkpoint, ResumesBitForBitAndContinuesTheMetrics) {
  const TestJob job = Noisy("micro_batches: 2 zero: 1");
  const RunSettings layout = {.layout = "data=2,pipeline=2"};
  const RunResult unbroken = RunJob(job, 4, {.layout = layout.layout, .steps = 8}).value();
  ASSERT_TRUE(Run(job, 4, 5, layout).ok());
  // As a run that was killed after its last checkpoint leaves it.
  std::ofstream(folder_ / "metrics", std::ios::app) << "{\"step\": 6, \"loss\": 1}\n{\"step\": 7";
  const RunResult resumed = Run(job, 4, 8, layout).value();
  EXPECT_THAT(notices_.str(), testing::EndsWith("step-000000005\n"));
  EXPECT_EQ(Difference(resumed, unbroken, 0), "");
  // Nothing is left to do.
  EXPECT_EQ(Difference(Run(job, 4, 8, layout).value(), unbroken, 0), "");
}

TEST_F(Checkpoint, ResumesInAnyLayout) {
  ASSERT_TRUE(Run(Noisy("zero: 3"), 3, 2, data_).ok());
  ASSERT_TRUE(Run(Noisy(), 4, 4, {.layout = "tensor=2,pipeline=2"}).ok());
  EXPECT_THAT(notices_.str(), HasSubstr("train.zero: 3 -> 0; ranks: 3 -> 4"));
  ASSERT_TRUE(Run(Noisy("zero: 2"), 4, 6, {.layout = "data=2,tensor=2"}).ok());
  EXPECT_EQ(Difference(Run(Noisy(), 1, 8).value(), RunJob(Noisy(), 1, {.steps = 8}).value()), "");
}

TEST_F(Checkpoint, ReportsChangedSettingsAndData) {
  ASSERT_TRUE(Run(Noisy(), 1, 4).ok());
  TestJob job = Edited(Edited(Noisy(), "lr: 0.02", "lr: 0.01"), "gelu", "relu");
  for (auto& [name, rows] : job.data) {
    rows.shape[0] = 16;
    rows.values.resize(ElementCount(rows.shape));
  }
  ASSERT_TRUE(Run(job, 1, 5).ok());
  EXPECT_THAT(notices_.str(),
              AllOf(HasSubstr("train.adamw.lr: 0.02 -> 0.01"), HasSubstr("the ops differ"),
                    HasSubstr("epoch: 3 -> 2, so it goes on at batch 1 of epoch 3")));
}

TEST_F(Checkpoint, ReportsEachKindOfChangeAndNoneThatTheLayoutMakes) {
  int64_t steps = 1;
  const auto changes_after_plain = [&](const TestJob& job, int ranks = 1,
                                       const RunSettings& settings = {}) {
    EXPECT_TRUE(Run(Noisy(), 1, steps++).ok());
    EXPECT_TRUE(Run(job, ranks, steps++, settings).ok());
    return notices_.str();
  };
  EXPECT_THAT(changes_after_plain(Edited(Noisy(), "rate: 0.1", "rate: 0.2")),
              HasSubstr("the ops differ, first at '"));
  TestJob rewired = Noisy();
  rewired.text = absl::StrReplaceAll(rewired.text, {{"input: \"labels\"", "input: \"ids\""}});
  EXPECT_THAT(changes_after_plain(rewired), HasSubstr("the ops differ, first at 'loss'"));
  EXPECT_THAT(
      changes_after_plain(Edited(Noisy(), "name: \"tokens\"", "name: \"tokens\" lr_scale: 2")),
      HasSubstr("'tokens': the defaults -> lr_scale 2"));
  TestJob other_data = Noisy();
  std::ranges::reverse(other_data.data["ids"].values);
  EXPECT_THAT(changes_after_plain(other_data), HasSubstr("the data of input 'ids' differs"));
  EXPECT_THAT(changes_after_plain(Noisy(), 4, {.layout = "tensor=2,pipeline=2", .recompute = true}),
              testing::EndsWith("with changes: ranks: 1 -> 4\n"));
}

// A trained vector on top of a frozen matrix of `size` by `size`.
TestJob Adapter(int64_t size, uint32_t seed) {
  std::mt19937 random(seed);
  TestJob job;
  const std::string base =
      job.Variable("base", Uniform({size, size}, random), "frozen: true" + WithSbp("S(1)"));
  const std::string product = job.Op("mul {}", {base, job.Variable("w", {{1}, {1}})});
  job.Train(job.Op("mean {}", {job.Op("tanh {}", {product})}), "steps: 9 adamw { lr: 0.1 }");
  return job;
}

TEST_F(Checkpoint, RefusesOtherFrozenWeightsInAnyLayout) {
  for (const int64_t size : {4, 200}) {
    fs::remove_all(store_);
    ASSERT_TRUE(Run(Adapter(size, 1), 3, 2).ok());
    TestJob swapped = Adapter(size, 1);
    std::swap(swapped.weights["base"].values[1], swapped.weights["base"].values[2]);
    EXPECT_THAT(Refused(swapped),
                HasSubstr("other frozen weights: the job has other values for base"));
    EXPECT_TRUE(Run(Adapter(size, 1), 2, 4).ok());
  }
}

TEST_F(Checkpoint, StoresLargeFrozenWeightsOnce) {
  const TestJob job = Adapter(200, 1);
  const TestTensors unbroken = RunJob(job, 1).value().weights;
  every_ = 1;
  ASSERT_TRUE(Run(job, 3, 2).ok());
  ASSERT_TRUE(Run(job, 2, 4).ok());
  ASSERT_THAT(Entries(),
              ElementsAre(testing::StartsWith("frozen-"), testing::_, testing::_, testing::_));
  EXPECT_LT(fs::file_size(store_ / "step-000000004/rank-0.safetensors"), 1000);

  // The job's own copy mends the stored one, and without either there is no going on.
  const fs::path shard = store_ / *Entries().begin() / "rank-1.safetensors";
  TestJob without_base = job;
  without_base.weights.erase("base");
  FlipLastByte(shard);
  EXPECT_THAT(Refused(without_base), HasSubstr("its frozen weights are damaged"));
  ASSERT_TRUE(Run(job, 2, 6).ok());
  EXPECT_THAT(notices_.str(), HasSubstr("again, as it is damaged"));
  EXPECT_EQ(WeightsDiffer(Run(without_base, 1, 9).value().weights, unbroken, 1e-6), "");
  ASSERT_TRUE(ExportCheckpoint(store_, folder_ / "out", [](const std::string&) {}).ok());
  EXPECT_EQ(WeightsDiffer(ReadTensors(folder_ / "out"), unbroken, 1e-6), "");
}

TEST_F(Checkpoint, HoldsTheLastGoodStepAfterBadData) {
  const TestJob good = Trained(ResidualNetwork());
  for (const int ranks : {1, 2}) {
    fs::remove_all(store_);
    TestJob bad = good;
    bad.data["labels"].values.back() = 99;
    EXPECT_THAT(Run(bad, ranks, 4, data_).status().message(), HasSubstr("step 2: "));
    EXPECT_THAT(Entries(), ElementsAre("step-000000001"));
    // The running averages, which the bad step and the one after it have changed, are put back too.
    EXPECT_EQ(Difference(Run(good, ranks, 4, data_).value(), RunJob(good, ranks, data_).value(), 0),
              "");
  }
}

TestJob Evaluated() {
  TestJob job = Noisy();
  job.text += "evaluation { every: 2 held_out_fraction: 0.3 }";
  return job;
}

TEST_F(Checkpoint, HoldsTheLastStepAfterBadHeldOutData) {
  TestJob bad = Evaluated();
  bad.data["labels"].values.back() = 99;
  EXPECT_THAT(Run(bad, 2, 6, data_).status().message(), HasSubstr("in the held-out data"));
  EXPECT_THAT(Entries(), ElementsAre("step-000000002"));
  EXPECT_EQ(Difference(Run(Evaluated(), 2, 6, data_).value(),
                       RunJob(Evaluated(), 2, {.layout = data_.layout, .steps = 6}).value(), 0),
            "");
}

TEST_F(Checkpoint, ReportsEachEvaluationOnce) {
  const RunResult unbroken = RunJob(Evaluated(), 1, {.steps = 6}).value();
  every_ = 2;
  for (const int64_t steps : {2, 2, 6, 6}) ASSERT_TRUE(Run(Evaluated(), 1, steps).ok());
  fs::remove_all(store_ / "step-000000006");
  EXPECT_EQ(Difference(Run(Evaluated(), 1, 6).value(), unbroken, 0), "");
}

TEST_F(Checkpoint, ExportsWhileARunReplacesItsCheckpoints) {
  every_ = 1;
  std::jthread run(
      [&] { EXPECT_TRUE(absl::IsCancelled(Run(Noisy("zero: 1"), 2, 1 << 30, data_).status())); });
  for (int exported = 0; exported < 100;) {
    const absl::Status status = ExportCheckpoint(
        store_, folder_ / "out",
        [](const std::string& notice) { EXPECT_THAT(notice, testing::Not(HasSubstr("damaged"))); });
    if (exported == 0 && !status.ok()) continue;  // The run has yet to write its first.
    EXPECT_TRUE(status.ok()) << status;
    ++exported;
  }
  stop_ = true;
}

TEST_F(Checkpoint, KeepsTheLastThreeAndExportsAnyOfThem) {
  every_ = 2;
  const RunResult result = Run(Noisy("zero: 3"), 3, 9, data_).value();
  EXPECT_THAT(Entries(), ElementsAre("step-000000006", "step-000000008", "step-000000009"));
  const auto exported = [&](const fs::path& from) {
    EXPECT_TRUE(ExportCheckpoint(from, folder_ / "out", [](const std::string&) {}).ok());
    return ReadTensors(folder_ / "out");
  };
  EXPECT_EQ(WeightsDiffer(exported(store_), result.weights), "");
  // Training went on while this one was written.
  EXPECT_EQ(WeightsDiffer(exported(store_ / "step-000000006"),
                          RunJob(Noisy("zero: 3"), 3, {.layout = "data=3", .steps = 6})->weights),
            "");
  EXPECT_THAT(ExportCheckpoint(folder_.path(), folder_ / "out", {}).message(),
              HasSubstr("has no checkpoint"));
}

TEST_F(Checkpoint, SkipsEachKindOfDamage) {
  const TestJob job = Noisy("zero: 1");
  every_ = 2;
  const TestTensors unbroken = Run(job, 2, 4, data_).value().weights;
  const fs::path last = store_ / "step-000000004";
  const std::vector<std::function<void()>> damages = {
      [&] { FlipLastByte(last / "rank-1.safetensors"); },
      [&] { FlipLastByte(last / "manifest.json"); },
      [&] { fs::resize_file(last / "rank-0.safetensors", 100); },
      [&] { fs::resize_file(last / "manifest.json", 0); },
      [&] { fs::remove(last / "rank-1.safetensors"); },
      [&] { fs::remove(last / "rank-1.xxh64"); },
      [&] {
        for (const char* name : {"rank-1.safetensors", "rank-1.xxh64"}) {
          fs::copy(store_ / "step-000000002" / name, last / name,
                   fs::copy_options::overwrite_existing);
        }
      },
      [&] { fs::rename(last, last.native() + ".partial"); }};
  for (const auto& damage : damages) {
    damage();
    EXPECT_EQ(WeightsDiffer(Run(job, 2, 4, data_).value().weights, unbroken), "");
    EXPECT_THAT(notices_.str(), AllOf(HasSubstr(last.native()), HasSubstr("after step 2")));
  }
  EXPECT_EQ(Entries().size(), 2 + 7) << "the damaged ones are set aside";
}

TEST_F(Checkpoint, RefusesRatherThanStartAfresh) {
  ASSERT_TRUE(Run(Noisy(), 2, 2, data_).ok());
  EXPECT_THAT(Refused(Trained(Gpt())), HasSubstr("belongs to another model: it lacks 'h1."));
  EXPECT_THAT(Refused(Trained(Gpt({.vocabulary = 25, .layers = 1}))),
              HasSubstr("'tokens' is F32 [24, 16] there, but F32 [25, 16] in the job"));
  EXPECT_THAT(Refused(Edited(Noisy(), "adamw { lr: 0.02 eps: 0.01", "sgd { lr: 1")),
              HasSubstr("another optimiser"));
  EXPECT_THAT(Refused(Noisy(), 1), HasSubstr("is past step 1"));
  {
    const auto held = CheckpointStore::Open(store_, *NewThreadTransports(1)[0], {});
    EXPECT_THAT(Refused(Noisy()), HasSubstr("another run is using it: process"));
  }
  FlipLastByte(store_ / "step-000000002/rank-0.safetensors");
  EXPECT_THAT(Refused(Noisy()), HasSubstr("every checkpoint there is damaged"));
  EXPECT_THAT(Entries(), ElementsAre("step-000000002"));

  proto::Manifest newer;
  newer.set_format_version(kCheckpointFormat + 1);
  fs::create_directory(store_ / "step-000000003");
  ASSERT_TRUE(WriteRankFiles(store_ / "step-000000003", 0, newer, {}, {}).ok());
  EXPECT_THAT(Refused(Noisy()), HasSubstr("from a newer Troupe"));
}

TEST_F(Checkpoint, NeedsOneFolderForAllRanks) {
  const absl::Status status = RunOnThreads(2, [&](Transport& host) {
    return CheckpointStore::Open(folder_ / absl::StrCat(host.rank()), host, {}).status();
  });
  EXPECT_THAT(status.message(), HasSubstr("need a shared file system"));
}

TEST_F(Checkpoint, StopsAllRanksAtOneStepOnRequest) {
  RunSettings settings = {.layout = "data=2,pipeline=2"};
  std::atomic<int> firings = 0;
  settings.before_firing = [&](int /*rank*/, const std::string& /*actor*/) {
    if (++firings == 300) stop_ = true;
  };
  ASSERT_TRUE(absl::IsCancelled(Run(Noisy(), 4, 1000, settings).status()));
  const int64_t steps = std::ssize(Column(ReadText(folder_ / "metrics"), "loss"));
  EXPECT_THAT(Entries(), ElementsAre(absl::StrCat("step-", absl::Dec(steps, absl::kZeroPad9))));
  stop_ = false;
  EXPECT_EQ(
      Difference(Run(Noisy(), 4, steps + 2, {.layout = settings.layout}).value(),
                 RunJob(Noisy(), 4, {.layout = settings.layout, .steps = steps + 2}).value(), 0),
      "");
}

TEST_F(Checkpoint, OfFormatOneStillOpens) {
  const fs::path fixture = "tests/checkpoint/format_1";
  fs::create_directories(store_);
  fs::copy(fixture / "step-000000003", store_ / "step-000000003");
  const TestJob job{.text = ReadText(fixture / "job.txtpb")};
  const RunResult resumed = Run(job, 3, 6).value();
  ASSERT_EQ(resumed.losses.size(), 3);
  EXPECT_EQ(WeightsDiffer(resumed.weights, RunJob(job, 1).value().weights, 1e-6), "");
}

TEST_F(Checkpoint, OfFormatTwoStillOpens) {
  const fs::path fixture = "tests/checkpoint/format_2";
  fs::create_directories(store_);
  // Bazel's copy of the fixture is made of links, which fs::copy follows.
  fs::copy(fixture / "store", store_, fs::copy_options::recursive);
  const TestJob job{.text = ReadText(fixture / "job.txtpb")};
  const TestTensors unbroken = RunJob(job, 1, {.steps = 3}).value().weights;
  ASSERT_TRUE(ExportCheckpoint(store_, folder_ / "out", [](const std::string&) {}).ok());
  EXPECT_EQ(WeightsDiffer(ReadTensors(folder_ / "out"), unbroken, 1e-6), "");
  const RunResult resumed = Run(job, 3, 6).value();
  EXPECT_THAT(notices_.str(), testing::EndsWith("with changes: ranks: 2 -> 3\n"));
  EXPECT_EQ(Entries().size(), 3) << "the frozen weights have the same fingerprint as they had";
  EXPECT_EQ(WeightsDiffer(resumed.weights, RunJob(job, 1).value().weights, 1e-6), "");
}

// Each batch is two of the rows, and only the gradient of "second" depends on them.
TestJob Poisoned(const std::vector<double>& rows, const std::string& train) {
  TestJob job;
  job.Input("x", {{std::ssize(rows), 1}, rows}, 2, WithSbp("S(0)"));
  const std::string first = job.Op("sum {}", {job.Variable("first", {{1}, {0}})});
  const std::string second =
      job.Op("sum {}", {job.Op("mul {}", {"x", job.Variable("second", {{1}, {0}})})});
  job.Train(job.Op("add {}", {first, second}), train);
  return job;
}

TEST_F(Checkpoint, SkipsUpdatesWhoseGradientsAreNotFinite) {
  for (const std::string train : {"sgd { lr: 1 }", "zero: 1 clip_norm: 99 sgd { lr: 1 }"}) {
    fs::remove_all(store_);
    const TestJob job = Poisoned({1, 2, 1, NAN, INFINITY, 1, 3, 4}, train);
    const RunResult result = Run(job, 2, 4).value();
    EXPECT_THAT(result.weights.at("first").values, ElementsAre(-2));
    EXPECT_THAT(result.weights.at("second").values, ElementsAre(-10));
    EXPECT_THAT(
        notices_.str(),
        AllOf(HasSubstr("step 2: skipped the update, because the gradient of 'second' is NaN"),
              HasSubstr("step 3: skipped the update, because the gradient of 'second' is inf")));
  }
}

TEST_F(Checkpoint, EndsARunThatOnlySkips) {
  std::vector<double> rows(60, NAN);
  rows[0] = rows[1] = 1;
  every_ = 3;
  const absl::Status status = Run(Poisoned(rows, "adamw { lr: 1 }"), 2, 30).status();
  EXPECT_EQ(Entries().size(), 4) << "the last checkpoint takes no earlier one's place";
  EXPECT_FALSE(absl::IsInvalidArgument(status));
  EXPECT_THAT(status.message(), AllOf(HasSubstr("skipped 10 updates in a row"),
                                      HasSubstr("in step 2 the gradient of 'second' is NaN")));
  EXPECT_LE(Column(ReadText(folder_ / "metrics"), "loss").size(), 12);
}

}  // namespace
}  // namespace troupe
