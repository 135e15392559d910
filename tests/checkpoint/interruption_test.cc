// Signals, kills and a full disk, against real processes.

#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <thread>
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
  Interruption() {
    job_.text += "evaluation { every: 3 held_out_fraction: 0.3 }";
    job_.WriteTo(folder_.path());
  }

  // A script in the folder. It has `$run`, and `wait_for FILE` to wait until that is not empty.
  ProcessResult Shell(const std::string& script) const {
    return RunProcess({"bash", "-c",
                       absl::Substitute(R"(
        run="$$PWD/launcher/troupe run job.txtpb --device=cpu --threads=1 --load=start.safetensors"
        run="$$run --zero=1 --checkpoint_dir=store --metrics=metrics --save=end"
        mpirun="$1"
        failing_disk=$$PWD/tests/checkpoint/failing_disk.so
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
    const RunResult resumed{{},
                            ReadTensors(folder_ / "end"),
                            Column(metrics, "loss"),
                            Column(metrics, "grad_norm"),
                            metrics};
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
  TestJob job_ = Trained(Gpt({.layers = 1, .dropout = 0.1}), "shuffle: true zero: 1");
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

TEST_F(Interruption, TwoHundredKillsChangeNothing) {
  std::mt19937 random(1);
  int half_written = 0;
  for (int kill = 0; kill < 200; ++kill) {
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
  EXPECT_EQ(Shell("find . -name '*.tmp'").output, "");
}

TEST_F(Interruption, AReaderThatHasGoneSavesAndStops) {
  ExpectSavedAndStopped("set -o pipefail; $run --ranks=2 --steps=9999999 | head -1");
}

TEST_F(Interruption, HangingUpSavesAndStops) {
  ExpectSavedAndStopped(R"(env --default-signal=HUP $run --ranks=2 --steps=9999999 &
                           wait_for metrics; kill -HUP $!; wait $!)");
}

TEST_F(Interruption, AReadErrorIsTriedAgainAndIsNoDamage) {
  ASSERT_EQ(Shell("$run --ranks=2 --steps=3 --checkpoint_every=2").exit_status, 0);
  const auto resume = [&](const char* file, int failures) {
    return Shell(absl::StrCat("LD_PRELOAD=$failing_disk FAILING_FILE=3/", file,
                              " FAILED_READS=", failures, " $run --ranks=2 --steps=3"));
  };
  EXPECT_THAT(resume("rank-1.xxh64", 2).errors, HasSubstr("resuming after step 3"));
  for (const char* file : {"manifest.json", "rank-1.safetensors"}) {
    const ProcessResult run = resume(file, 999);
    EXPECT_EQ(run.exit_status, 1);
    EXPECT_THAT(run.errors, HasSubstr(absl::StrCat(file, ": cannot be read: Input/output error")));
  }
  EXPECT_EQ(Shell("ls store").output, "lock\nstep-000000002\nstep-000000003\n");
}

TEST_F(Interruption, ALockThatLingersIsWaitedForAndIsNoRefusal) {
  std::filesystem::create_directory(folder_ / "store");
  std::ofstream(folder_ / "store/lock") << "process 1 on a-crashed-host, run 1";
  const int descriptor = open((folder_ / "store/lock").c_str(), O_RDONLY | O_CLOEXEC);
  struct flock whole_file = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
  ASSERT_EQ(fcntl(descriptor, F_OFD_SETLK, &whole_file), 0);
  const ProcessResult run = Shell("$run");
  EXPECT_EQ(run.exit_status, 1);
  EXPECT_THAT(run.errors, HasSubstr("a-crashed-host"));
  const std::jthread expiry([&] {
    Shell("wait_for errors");
    close(descriptor);
  });
  EXPECT_EQ(Shell("$run 2>errors").exit_status, 0);
}

TEST_F(Interruption, FullDiskEndsTheRunAndSparesTheCheckpointBefore) {
  ASSERT_EQ(Shell("$run --ranks=2 --steps=3").exit_status, 0);
  // A limit on the size of files refuses a write as a full disk does, and needs no root.
  const ProcessResult run = Shell(R"(trap '' XFSZ; ulimit -f 8
      $run --ranks=2 --steps=9999999 --checkpoint_every=40 --save= --metrics= --crash_dir=crash)");
  EXPECT_EQ(run.exit_status, 1);
  EXPECT_THAT(run.errors, HasSubstr("could not write the checkpoint of step 40: "));
  EXPECT_EQ(Shell("ls store").output, "lock\nstep-000000003\n");
  ExpectResumesAsIfUnbroken();
}

}  // namespace
}  // namespace troupe
