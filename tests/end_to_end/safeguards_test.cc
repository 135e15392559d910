// What the troupe command does about surroundings and flags that would spoil a run.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "tests/comm/subprocess.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using Words = std::vector<std::string>;

class Safeguard : public testing::Test {
 protected:
  Safeguard() { gpt_.WriteTo(folder_.path()); }

  // It runs in `folder`, with `variables` in its environment.
  static Words Command(const fs::path& folder, const Words& flags, const Words& variables = {}) {
    Words words = {"env", "-C", folder};
    words.insert(words.end(), variables.begin(), variables.end());
    words.insert(words.end(), {fs::absolute("launcher/troupe"), "run", "job.txtpb", "--device=cpu",
                               "--load=start.safetensors"});
    words.insert(words.end(), flags.begin(), flags.end());
    return words;
  }
  ProcessResult Run(const Words& flags, const Words& variables = {}) const {
    return RunProcess(Command(folder_.path(), flags, variables));
  }
  // Rank 1 has a folder of its own, with `other` in it.
  ProcessResult RunBeside(const TestJob& other, const Words& flags = {}) const {
    const ScratchFolder elsewhere;
    other.WriteTo(elsewhere.path());
    Words words = UnderMpirun(1, Command(folder_.path(), flags));
    const Words second = Command(elsewhere.path(), flags);
    words.insert(words.end(), {":", "-n", "1"});
    words.insert(words.end(), second.begin(), second.end());
    return RunProcess(words);
  }
  static void ExpectRefused(const ProcessResult& run, const std::string& words) {
    EXPECT_EQ(run.exit_status, 2);
    EXPECT_THAT(run.errors, HasSubstr(words));
  }

  const ScratchFolder folder_;
  const TestJob gpt_ = Trained(Gpt({.layers = 1}));
};

TEST_F(Safeguard, NoOpenMpSettingChangesAProduct) {
  std::ofstream(folder_ / "job.txtpb") << R"(
      variable { name: "a" shape: [256, 256] init { constant: 1 } }
      op { output: "p" input: ["a", "a"] matmul { transpose_b: true } }
      op { output: "q" input: ["p", "a"] matmul {} }
      op { output: "loss" input: "q" mean {} }
      train { loss: "loss" steps: 1 sgd { lr: 0 } })";
  for (const char* setting :
       {"OMP_THREAD_LIMIT=1", "OMP_THREAD_LIMIT=2", "OMP_DYNAMIC=true", "OMP_MAX_ACTIVE_LEVELS=0",
        "OMP_PROC_BIND=true", "OMP_NUM_THREADS=x"}) {
    EXPECT_THAT(Run({"--threads=3"}, {setting}).output, HasSubstr("loss 65536.0")) << setting;
  }
}

TEST_F(Safeguard, ThreadCountsFollowOpenMpsConventions) {
  EXPECT_THAT(Run({}, {"OMP_NUM_THREADS=3,1"}).output, HasSubstr("CPU, 3 threads"));
  EXPECT_THAT(Run({"--threads=2"}, {"OMP_NUM_THREADS=3"}).output, HasSubstr("CPU, 2 threads"));
  const ProcessResult limited = Run({"--threads=2"}, {"OMP_THREAD_LIMIT=1"});
  EXPECT_THAT(limited.output, HasSubstr("CPU, 1 thread"));
  EXPECT_THAT(limited.errors, HasSubstr("OMP_THREAD_LIMIT allows only 1 of 2"));
  const ProcessResult bound = Run({"--steps=0"}, {"OMP_PROC_BIND=true"});
  EXPECT_EQ(bound.output, Run({"--steps=0"}).output);
  EXPECT_EQ(bound.errors, "");
}

TEST_F(Safeguard, RanksCompareTheirDataAndWeights) {
  EXPECT_EQ(RunBeside(gpt_).exit_status, 0);
  TestJob other = gpt_;
  other.weights.begin()->second.values.back() += 1;
  ExpectRefused(RunBeside(other), "ranks 0 and 1 have different weights");
  other = gpt_;
  other.data["ids"].values[50] = other.data["ids"].values[50] == 1 ? 2 : 1;
  ExpectRefused(RunBeside(other), "different data for input 'ids'");
  other = gpt_;
  for (auto& [name, rows] : other.data) {
    rows.shape[0] += 5;
    rows.values.resize(ElementCount(rows.shape));
  }
  ExpectRefused(RunBeside(other), "24 rows and 29 rows");
}

TEST_F(Safeguard, NoOutputOverwritesDataWeightsOrACheckpoint) {
  const std::string data = ReadText(folder_ / "ids.npy");
  fs::create_symlink("ids.npy", folder_ / "link");
  fs::create_hard_link(folder_ / "ids.npy", folder_ / "alias");
  for (const char* flag : {"--save=", "--outputs=", "--trace=", "--metrics="}) {
    for (const char* path : {"./ids.npy", "link", "alias"}) {
      ExpectRefused(Run({std::string(flag) + path}), "would overwrite the data of input 'ids'");
    }
  }
  EXPECT_EQ(ReadText(folder_ / "ids.npy"), data);

  fs::copy(folder_ / "start.safetensors", folder_ / "part");
  std::ofstream(folder_ / "index.json") << R"({"weight_map": {"tokens": "part"}})";
  ExpectRefused(Run({"--load=index.json", "--save=part"}), "would overwrite a part of --load");
  ASSERT_EQ(Run({"--checkpoint_dir=store", "--save=start.safetensors"}).exit_status, 0);
  ExpectRefused(Run({"--metrics=store/step-000000004/manifest.json"}), "part of a checkpoint");
}

TEST_F(Safeguard, WarnsOfANumberThatBecomesInfinite) {
  std::ofstream(folder_ / "job.txtpb", std::ios::app)
      << R"(op { output: "big" constant { value: 1e300 } })";
  EXPECT_THAT(Run({}).errors, HasSubstr("op 'big' has the number 1e+300"));
}

TEST_F(Safeguard, ControlCharactersInNamesStayText) {
  const std::string job = R"job(name: "\033[2J"
      variable { name: "w\033[2J\000" shape: 4 sbp: "S(0)" init { constant: 1 } }
      op { output: "y\033[2J\r" input: "w\033[2J\000" neg {} sbp: "B" } output: "y\033[2J\r")job";
  std::ofstream(folder_ / "job.txtpb") << job;
  const Words plan = {"launcher/troupe", "plan", folder_ / "job.txtpb", "--ranks=2"};
  Words dot = plan;
  dot.emplace_back("--dot");
  std::vector<ProcessResult> results = {Run({}), RunProcess(plan), RunProcess(dot)};
  std::ofstream(folder_ / "job.txtpb") << job << R"(output: "z\033[2J")";
  results.push_back(Run({}));
  for (const ProcessResult& result : results) {
    const std::string shown = result.output + result.errors;
    EXPECT_THAT(shown, HasSubstr("x1b[2J"));
    EXPECT_EQ(shown.find_first_of(std::string("\x1B\r\0", 3)), std::string::npos) << shown;
  }
}

TEST_F(Safeguard, EachRankKeepsALogAndTheTerminalStaysQuiet) {
  const Words flags = {"--log_dir=logs", "--checkpoint_dir=store", "--threads=1"};
  const ProcessResult run = RunProcess(UnderMpirun(2, Command(folder_.path(), flags)));
  EXPECT_EQ(run.errors, "");
  for (const char* rank : {"0", "1"}) {
    EXPECT_THAT(ReadText(folder_ / absl::StrCat("logs/troupe.rank-", rank, ".INFO")),
                AllOf(HasSubstr("on host"), HasSubstr("Open MPI"), HasSubstr("oneDNN"),
                      HasSubstr(absl::StrCat("rank ", rank, ": device: CPU, 1 thread")),
                      HasSubstr("compiling took"), HasSubstr("communicator of ranks 0,1"),
                      HasSubstr("checkpoint of step 4 is published"),
                      HasSubstr("ending with status 0"), Not(HasSubstr("step 1: loss"))));
  }
  EXPECT_EQ(Run({"--log_dir=more", "--v=1"}).errors, "");
  EXPECT_THAT(ReadText(folder_ / "more/troupe.rank-0.INFO"), HasSubstr("step 1: loss"));
  ExpectRefused(Run({"--log_dir=last", "--data_dir=nowhere"}), "does not exist");
  EXPECT_THAT(ReadText(folder_ / "last/troupe.rank-0.INFO"),
              testing::ContainsRegex("ending with status 2.*nowhere/ids.npy"));
  ExpectRefused(Run({"--v=1"}), "--v needs --log_dir");
  ExpectRefused(Run({"--log_dir=job.txtpb"}), "--log_dir: cannot write");
}

}  // namespace
}  // namespace troupe
