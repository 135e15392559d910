// The troupe command, alone and under a real mpirun.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "tests/comm/subprocess.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

using testing::HasSubstr;

class Command : public testing::Test {
 protected:
  Command() { gpt_.WriteTo(folder_.path()); }

  // With no processes, it runs without mpirun.
  ProcessResult Troupe(int processes, const std::string& command,
                       std::vector<std::string> flags) const {
    flags.insert(flags.begin(),
                 {"launcher/troupe", command, folder_ / "job.txtpb", "--device=cpu"});
    return RunProcess(processes == 0 ? flags : UnderMpirun(processes, flags));
  }
  std::string Load() const { return "--load=" + folder_ / "start.safetensors"; }

  static size_t Count(const std::string& text, const std::string& word) {
    return std::vector<std::string>(absl::StrSplit(text, word)).size() - 1;
  }

  const ScratchFolder folder_;
  const TestJob gpt_ = Trained(Gpt({.dropout = 0.1}));
};

TEST_F(Command, TrainsUnderMpirunAsOnOneRank) {
  const RunResult alone = RunJob(gpt_, 1).value();
  const std::vector<std::pair<int, std::vector<std::string>>> runs = {
      {3, {}},
      {4, {"--layout=tensor=2,pipeline=2", "--micro_batches=4", "--recompute"}},
      {2, {"--zero=3", "--communication_thread"}},
      {0, {"--ranks=4", "--layout=auto"}}};
  for (auto [processes, flags] : runs) {
    flags.insert(flags.end(),
                 {Load(), "--save=" + folder_ / "end", "--metrics", folder_ / "metrics"});
    const ProcessResult run = Troupe(processes, "run", flags);
    ASSERT_EQ(run.exit_status, 0) << run.errors;
    EXPECT_EQ(Count(run.output, "step 4/4"), 1) << run.output;
    const std::string metrics = ReadText(folder_ / "metrics");
    const RunResult result{
        {}, ReadTensors(folder_ / "end"), Column(metrics, "loss"), Column(metrics, "grad_norm")};
    EXPECT_EQ(Difference(result, alone), "") << flags[0];
  }
}

TEST_F(Command, TracesTheCollectivesThatThePlanLists) {
  ASSERT_EQ(Troupe(2, "run", {Load(), "--steps=2", "--zero=1", "--trace=" + folder_ / "trace"})
                .exit_status,
            0);
  const auto trace = nlohmann::json::parse(ReadText(folder_ / "trace"));
  nlohmann::json traced;
  for (nlohmann::json event : trace["traceEvents"]) {
    if (event.value("cat", "") != "collective" || event["pid"] != 0 || event["args"]["step"] != 2)
      continue;
    event["args"].erase("step");
    traced.push_back(event["args"]);
  }
  const auto plan =
      nlohmann::json::parse(Troupe(0, "plan", {"--ranks=2", "--zero=1", "--json"}).output);
  for (const char* kind : {"reduce_scatter", "all_gather"})
    EXPECT_THAT(traced.dump(), HasSubstr(kind));
  EXPECT_EQ(traced, plan["collectives"]);
  EXPECT_EQ(plan["peak_bytes"].size(), 2);
}

TEST_F(Command, PrintsAPlanForPeopleAndForGraphviz) {
  const std::string text = Troupe(0, "plan", {"--ranks=4", "--layout=tensor=2,pipeline=2"}).output;
  for (const char* words : {"optimizer", "h0.out is P but", "send_receive", "bubble", "GFLOP/s"})
    EXPECT_THAT(text, HasSubstr(words));
  EXPECT_THAT(Troupe(0, "plan", {"--ranks=2", "--layout=pipeline=2", "--dot"}).output,
              testing::ContainsRegex("^digraph.*rank1_1 -> rank1_"));
}

TEST_F(Command, DumpsTheGraphAfterEachPass) {
  ASSERT_EQ(Troupe(0, "plan", {"--ranks=2", "--dump_passes=" + folder_ / "passes"}).exit_status, 0);
  EXPECT_THAT(ReadText(folder_ / "passes/00_import.txt"), HasSubstr("%logits = matmul"));
  EXPECT_THAT(ReadText(folder_ / "passes/03_autograd.txt"), HasSubstr("= attention_backward"));
  const ProcessResult refused = Troupe(0, "plan", {"--dump_passes=" + folder_ / "job.txtpb"});
  EXPECT_EQ(refused.exit_status, 2);
  EXPECT_THAT(refused.errors, HasSubstr("--dump_passes: cannot make"));
}

TEST_F(Command, PlansForTheHardwareThatItHasCalibrated) {
  const std::string file = folder_ / "hardware.txtpb";
  const ProcessResult measured =
      RunProcess(UnderMpirun(2, {"launcher/troupe", "calibrate", file, "--device=cpu"}),
                 std::chrono::seconds(600));
  ASSERT_EQ(measured.exit_status, 0) << measured.errors;
  EXPECT_EQ(Count(measured.errors, "cannot measure the network"), 1) << measured.errors;
  for (const char* words : {"ranks_per_host: 2", "kind: \"attention_backward", "precision: BF16"})
    EXPECT_THAT(ReadText(file), HasSubstr(words));
  EXPECT_THAT(Troupe(0, "plan", {"--ranks=2", "--hardware=" + file}).output,
              HasSubstr("as calibrated (CPU, "));
}

TEST_F(Command, RefusesHardwareThatItCannotUse) {
  const auto refusal = [&](const std::string& hardware) {
    const ProcessResult plan = Troupe(0, "plan", {"--hardware=" + hardware});
    EXPECT_EQ(plan.exit_status, 2) << hardware;
    return plan.errors;
  };
  EXPECT_THAT(refusal("h900"), HasSubstr("neither a file nor one of cpu, a100, h100, h200, pcie"));
  EXPECT_THAT(refusal("H100"), HasSubstr("is for --device=cuda"));
  std::ofstream(folder_ / "typo.txtpb") << "device: 'cpu'\narithmetic { flop: 1 }";
  EXPECT_THAT(refusal(folder_ / "typo.txtpb"), HasSubstr("typo.txtpb:2"));
  std::ofstream(folder_ / "idle.txtpb") << "device: 'cpu' arithmetic { flops: 0 }";
  EXPECT_THAT(refusal(folder_ / "idle.txtpb"), HasSubstr("flops must be from 1"));
}

TEST_F(Command, ResumesAlongOtherAxesAndUnderAnotherSchedule) {
  const TestJob job = Trained(Decoder({.batch = 8, .time = 4, .experts = 4}), "micro_batches: 2");
  job.WriteTo(folder_.path());
  const std::string checkpoints = "--checkpoint_dir=" + folder_ / "checkpoints";
  for (std::vector<std::string> flags : std::vector<std::vector<std::string>>{
           {"--steps=1", "--layout=expert=2,context=2", "--zero=1"},
           {"--steps=2", "--layout=replica=2,data=2", "--zero=3"},
           {"--steps=3", "--layout=tensor=2,pipeline=2", "--schedule=zero_bubble", "--chunks=2"},
           {"--steps=4", "--layout=expert=4", "--save=" + folder_ / "end"}}) {
    flags.insert(flags.end(), {"--ranks=4", Load(), checkpoints});
    const ProcessResult run = Troupe(0, "run", flags);
    ASSERT_EQ(run.exit_status, 0) << run.errors;
    EXPECT_EQ(Count(run.output, "step 1/"), flags[0] == "--steps=1" ? 1 : 0) << run.output;
  }
  const TestTensors resumed = ReadTensors(folder_ / "end");
  const RunResult alone = RunJob(job, 1).value();
  for (const auto& [name, weight] : alone.weights)
    EXPECT_EQ(Difference(resumed.at(name), weight, 1e-4), "") << name;
}

TEST_F(Command, RefusesOnceWithStatusTwo) {
  const auto expect_refused = [&](int processes, const std::vector<std::string>& flags,
                                  const std::string& words) {
    const ProcessResult run = Troupe(processes, "run", flags);
    EXPECT_EQ(run.exit_status, 2) << words;
    EXPECT_EQ(Count(run.errors, words), 1) << run.errors;
  };
  expect_refused(3, {"--stepz=1"}, "has no flag --stepz; did you mean 'steps'?");
  expect_refused(2, {Load(), "--data_dir=/no/such/folder"}, "/no/such/folder/ids.npy");
  expect_refused(0, {"--steps=many"}, "--steps takes a number");
  expect_refused(0, {"--layout=data=2"}, "must multiply to the run's 1 rank");
  expect_refused(0, {Load(), "--save=/no/such/folder/end"}, "/no/such/folder/end");
  expect_refused(0, {Load(), "--memory_limit=1MiB"}, "over --memory_limit=1MiB");
  expect_refused(0, {Load(), "--metrics=" + folder_ / "job.txtpb"},
                 "--metrics would overwrite the job");
  EXPECT_EQ(ReadText(folder_ / "job.txtpb"), gpt_.text);
}

TEST_F(Command, RefusesRanksThatWereStartedDifferently) {
  std::vector<std::string> words =
      UnderMpirun(1, {"launcher/troupe", "run", folder_ / "job.txtpb", Load(), ":", "-n", "1"});
  words.insert(words.end(), {"launcher/troupe", "run", folder_ / "job.txtpb", Load(), "--steps=2"});
  const ProcessResult run = RunProcess(words);
  EXPECT_EQ(run.exit_status, 2);
  EXPECT_THAT(run.errors, HasSubstr("ranks 0 and 1 have different flags"));
}

TEST_F(Command, FailsWithStatusOneAndSavesTheLastGoodStep) {
  TestJob job = gpt_;
  job.data["labels"].values.back() = 99;
  job.WriteTo(folder_.path());
  const ProcessResult run = Troupe(2, "run", {Load(), "--save=" + folder_ / "end"});
  EXPECT_EQ(run.exit_status, 1);
  EXPECT_EQ(Count(run.errors, "but got 99"), 1) << run.errors;
  EXPECT_EQ(Difference(RunResult{.weights = ReadTensors(folder_ / "end")},
                       RunResult{.weights = RunJob(job, 1, {.steps = 2}).value().weights}),
            "");

  // With no good step there is nothing to put in the place of earlier weights.
  job.data["labels"].values.front() = 99;
  job.WriteTo(folder_.path());
  std::ofstream(folder_ / "end") << "earlier";
  EXPECT_EQ(Troupe(0, "run", {Load(), "--save=" + folder_ / "end"}).exit_status, 1);
  EXPECT_EQ(ReadText(folder_ / "end"), "earlier");
}

TEST_F(Command, LearnsATextAndContinuesIt) {
  std::string text;
  for (int line = 0; line < 100; ++line) text += "añb cd\n";  // Not a window's length.
  std::ofstream(folder_ / "text") << text;
  const std::string model = gpt_.text.substr(
      gpt_.text.find("variable"), gpt_.text.find("train {") - gpt_.text.find("variable"));
  std::ofstream(folder_ / "job.txtpb") << model << R"(
      input { name: "ids" dtype: I32 shape: [8, 6] file: "text" tokens {} }
      input { name: "labels" dtype: I32 shape: [8, 6] file: "text" tokens { next: true } }
      train { loss: "loss" steps: 150 shuffle: true adamw { lr: 0.01 } })";
  ASSERT_EQ(Troupe(0, "run", {Load(), "--threads=1", "--save=" + folder_ / "end"}).exit_status, 0);
  const std::string load = "--load=" + folder_ / "end";
  EXPECT_EQ(Troupe(2, "generate", {load, "--prompt=añ", "--tokens=13", "--temperature=0"}).output,
            "añb cd\nañb cd\na\n");
  EXPECT_THAT(Troupe(0, "generate", {load, "--prompt=az"}).errors,
              HasSubstr("at the start of \"z\""));

  // A character that sorts before most others must not renumber them.
  std::ofstream(folder_ / "text") << text << "!";
  const ProcessResult tuned = Troupe(0, "run", {load, "--steps=1", "--save=" + folder_ / "end"});
  EXPECT_THAT(tuned.errors, HasSubstr("new ones are numbered from 7: '!'"));
  EXPECT_THAT(tuned.output, HasSubstr("loss 0.0"));
  EXPECT_THAT(Troupe(0, "run", {load, "--steps=1", "--renumber"}).output,
              testing::Not(HasSubstr("loss 0.")));
  std::filesystem::remove(folder_ / "text");
  EXPECT_EQ(Troupe(0, "generate", {load, "--prompt=añ", "--tokens=4", "--temperature=0"}).output,
            "añb cd\n");
}

}  // namespace
}  // namespace troupe
