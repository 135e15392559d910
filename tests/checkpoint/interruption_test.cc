// Signals, kills and a full disk, against real processes.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "tests/comm/subprocess.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

using testing::HasSubstr;

class Interruption : public testing::Test {
 protected:
  Interruption() { job_.WriteTo(folder_.path()); }

  // A script in the folder. It has `$run`, and `wait_for FILE` to wait until that is not empty.
  ProcessResult Shell(const std::string& script) const {
    return RunProcess({"bash", "-c",
                       absl::Substitute(R"(
        run="$$PWD/launcher/troupe run job.txtpb --device=cpu --threads=1 --load=start.safetensors"
        run="$$run --zero=1 --checkpoint_dir=store --metrics=metrics --save=end"
        mpirun="$1"
        wait_for() { until [[ -s $$1 ]]; do sleep 0.002; done; }
        cd "$0" || exit
        $2)",
                                        folder_.path().native(),
                                        absl::StrJoin(UnderMpirun(2, {}), " "), script)});
  }

  int64_t StepsInMetrics() const {
    return std::ssize(Column(ReadText(folder_ / "metrics"), "loss"));
  }

  void ExpectResumesAsIfUnbroken() const {
    const int64_t steps = StepsInMetrics() + 2;
    const ProcessResult run = Shell(absl::StrCat("$run --ranks=2 --steps=", steps));
    ASSERT_EQ(run.exit_status, 0) << run.errors;
    EXPECT_THAT(run.errors, HasSubstr("resuming after step"));
    EXPECT_THAT(run.errors, testing::Not(HasSubstr("damaged")));
    const std::string metrics = ReadText(folder_ / "metrics");
    const RunResult resumed{
        {}, ReadTensors(folder_ / "end"), Column(metrics, "loss"), Column(metrics, "grad_norm")};
    EXPECT_EQ(Difference(resumed, RunJob(job_, 2, {.layout = "data=2", .steps = steps}).value(), 0),
              "");
  }

  void ExpectSavedAndStopped(const std::string& script) const {
    const ProcessResult run = Shell(script);
    EXPECT_EQ(run.exit_status, 0) << run.errors;
    EXPECT_THAT(run.errors, HasSubstr(absl::StrCat("stopped after step ", StepsInMetrics(), "\n")));
    EXPECT_TRUE(std::filesystem::exists(
        folder_ / absl::StrCat("store/step-", absl::Dec(StepsInMetrics(), absl::kZeroPad9))));
    ExpectResumesAsIfUnbroken();
  }

  const ScratchFolder folder_;
  const TestJob job_ = Trained(Gpt({.layers = 1, .dropout = 0.1}), "shuffle: true zero: 1");
};

TEST_F(Interruption, SignalToMpirunSavesAndStops) {
  ExpectSavedAndStopped("$mpirun $run --steps=9999999 & wait_for metrics; kill -USR1 $!; wait $!");
}

TEST_F(Interruption, SignalToOneRankSavesAndStops) {
  ExpectSavedAndStopped(R"(
      $mpirun bash -c 'echo $$ >pid$OMPI_COMM_WORLD_RANK; exec "$@"' - $run --steps=9999999 &
      wait_for metrics; kill -USR1 $(cat pid1); wait $!)");
}

TEST_F(Interruption, TerminationSavesAndStops) {
  ExpectSavedAndStopped(
      "$run --ranks=2 --steps=9999999 & wait_for metrics; kill -TERM $!; wait $!");
}

TEST_F(Interruption, ControlCSavesAndStops) {
  ExpectSavedAndStopped(R"(env --default-signal=INT $run --ranks=2 --steps=9999999 &
                           wait_for metrics; kill -INT $!; wait $!)");
}

TEST_F(Interruption, TerminatingMpirunDamagesNothing) {
  Shell(R"($mpirun $run --steps=9999999 --checkpoint_every=1 --checkpoint_keep=99999 &
           wait_for store/step-000000001/manifest.json; kill -TERM $!; wait $!)");
  ExpectResumesAsIfUnbroken();
}

TEST_F(Interruption, FiftyKillsChangeNothing) {
  std::mt19937 random(1);
  int half_written = 0;
  for (int kill = 0; kill < 50; ++kill) {
    // Most come once training has begun, when a checkpoint is nearly always being written.
    const ProcessResult run =
        Shell(absl::StrCat("rm -f log; $run --ranks=2 --steps=9999999 --checkpoint_every=1 "
                           "--checkpoint_keep=1 >log & ",
                           kill % 5 == 0 ? "" : "wait_for log; ", "sleep 0.0", 10 + random() % 50,
                           "; kill -KILL $!; wait $!"));
    ASSERT_EQ(run.exit_status, 137) << run.errors;
    ASSERT_THAT(run.errors, testing::Not(HasSubstr("damaged")));
    half_written += run.errors.find("half-written") != std::string::npos ? 1 : 0;
  }
  EXPECT_GT(half_written, 0);
  ExpectResumesAsIfUnbroken();
}

TEST_F(Interruption, FullDiskEndsTheRunAndSparesTheCheckpointBefore) {
  ASSERT_EQ(Shell("$run --ranks=2 --steps=2").exit_status, 0);
  // A limit on the size of files refuses a write as a full disk does, and needs no root.
  const ProcessResult run = Shell(R"(trap '' XFSZ; ulimit -f 8
      $run --ranks=2 --steps=9999999 --checkpoint_every=40 --save= --metrics= --crash_dir=crash)");
  EXPECT_EQ(run.exit_status, 1);
  EXPECT_THAT(run.errors, HasSubstr("could not write the checkpoint of step 40: "));
  EXPECT_EQ(Shell("ls store").output, "lock\nstep-000000002\n");
  ExpectResumesAsIfUnbroken();
}

}  // namespace
}  // namespace troupe
