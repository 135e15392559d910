// Schedules and the axes of --layout give the one-rank answer.

#include <gtest/gtest.h>

#include <string>
#include <utility>

#include "runtime/drivers/run.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

void ExpectSameAnswer(const TestJob& job, int ranks, RunSettings settings,
                      double tolerance = 1e-4) {
  SCOPED_TRACE(settings.layout);
  const RunResult alone = RunJob(job, 1).value();
  settings.communication_thread = true;
  const absl::StatusOr<RunResult> spread = RunJob(job, ranks, settings);
  ASSERT_TRUE(spread.ok()) << spread.status();
  EXPECT_EQ(Difference(*spread, alone, tolerance), "");
}

TEST(Schedules, ChangeNoBit) {
  for (const std::string more : {"", "precision: BF16", "zero: 2"}) {
    const TestJob job = Trained(Gpt({.layers = 4, .dropout = 0.1}), "micro_batches: 4 " + more);
    const RunResult plain =
        RunJob(job, 4, {.layout = "data=2,pipeline=2", .schedule = "1f1b"}).value();
    for (const auto& [schedule, chunks] : {std::pair("", 1),
                                           {"auto", 1},
                                           {"zero_bubble", 1},
                                           {"interleaved", 2},
                                           {"zero_bubble", 2}}) {
      const absl::StatusOr<RunResult> other =
          RunJob(job, 4, {.layout = "data=2,pipeline=2", .schedule = schedule, .chunks = chunks});
      ASSERT_TRUE(other.ok()) << other.status();
      EXPECT_EQ(Difference(*other, plain, 0), "") << schedule << " " << chunks << " " << more;
    }
  }
}

TEST(ContextParallel, TrainsWithMasksPackingDropoutAndShiftedLabels) {
  for (const int64_t key_heads : {4, 1}) {
    for (const bool shifts : {false, true}) {
      const TestJob job =
          Trained(Decoder({.time = 13, .key_heads = key_heads, .masks = true, .shifts = shifts}));
      ExpectSameAnswer(job, 4, {.layout = "context=4"});
      ExpectSameAnswer(job, 6, {.layout = "data=2,context=3", .recompute = true});
      ExpectSameAnswer(job, 4, {.layout = "context=2,tensor=2"});
    }
  }
}

TEST(ExpertParallel, DropsNoToken) {
  for (const bool bias : {false, true}) {
    const TestJob model = Decoder({.batch = 6, .time = 5, .experts = 5, .expert_bias = bias});
    ExpectSameAnswer(Trained(model), 4, {.layout = "expert=4"});
    ExpectSameAnswer(Trained(model, "zero: 3"), 4, {.layout = "data=2,expert=2"});
    ExpectSameAnswer(Trained(model, "micro_batches: 3"), 8,
                     {.layout = "expert=2,context=2,pipeline=2"});
    ExpectSameAnswer(Trained(model), 4, {.layout = "expert=2,tensor=2"});
  }
}

TEST(TensorParallel, TrainsAJointProjectionAndSumsInBF16) {
  const TestJob model = Decoder({.key_heads = 2, .joint = true});
  ExpectSameAnswer(Trained(model, "micro_batches: 2 zero: 1"), 4, {.layout = "data=2,tensor=2"});
  ExpectSameAnswer(Trained(model, "precision: BF16 bf16_on_the_wire: true"), 2,
                   {.layout = "tensor=2"}, 0.05);
}

TEST(Zero, TrainsWithReplicasAndUnevenShards) {
  for (const int stage : {1, 2, 3}) {
    const TestJob job =
        Trained(Gpt({.batch = 12, .layers = 4}), absl::StrCat("micro_batches: 2 zero: ", stage));
    ExpectSameAnswer(job, 6, {.layout = "replica=2,data=3"});
  }
}

TEST(ScaleOut, EmulatedGpusGiveTheCpusAnswer) {
  SKIP_WITHOUT_EMULATOR();
  const EmulatedGpus gpus({});
  const TestJob dense =
      Decoder({.batch = 4, .time = 9, .key_heads = 1, .head_width = 8, .masks = true});
  ExpectSameAnswer(Trained(dense, "zero: 1"), 4, On(gpus, {.layout = "context=4"}));
  ExpectSameAnswer(Trained(dense, "precision: BF16"), 2, On(gpus, {.layout = "context=2"}), 0.05);
  ExpectSameAnswer(Trained(dense, "zero: 2 micro_batches: 2"), 4,
                   On(gpus, {.layout = "data=2,pipeline=2", .schedule = "zero_bubble"}));
  ExpectSameAnswer(
      Trained(Decoder({.batch = 4, .time = 4, .experts = 4}), "zero: 1 precision: BF16"), 4,
      On(gpus, {.layout = "data=2,expert=2"}), 0.05);
}

}  // namespace
}  // namespace troupe
