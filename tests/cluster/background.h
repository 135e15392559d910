// Runs `troupe` under mpirun while a test does things to it.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "tests/comm/subprocess.h"
#include "tests/support/models.h"

namespace troupe {

using Words = std::vector<std::string>;

inline Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline bool Eventually(const std::function<bool()>& holds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!holds()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

// Has a small GPT in a folder, with its data and first weights.
class ClusterTest : public testing::Test {
 protected:
  ClusterTest() { job_.WriteTo(folder_.path()); }

  std::string Path() const { return folder_ / "job.txtpb"; }
  Words JobWords() const {
    return {Path(), "--device=cpu", "--load=" + folder_ / "start.safetensors"};
  }
  static bool HasSteps(const std::string& metrics) { return ReadText(metrics).ends_with('\n'); }

  // Of a run that saved to "end" and wrote "metrics".
  std::string DifferenceFromOneRank() const {
    const std::string metrics = ReadText(folder_ / "metrics");
    return Difference(
        {{}, ReadTensors(folder_ / "end"), Column(metrics, "loss"), Column(metrics, "grad_norm")},
        RunJob(job_, 1).value());
  }

  const ScratchFolder folder_;
  const TestJob job_ = Trained(Gpt({.layers = 1, .dropout = 0.1}));
};

class Background {
 public:
  // A rank for each command.
  explicit Background(const std::vector<Words>& commands) : ranks_(std::ssize(commands)) {
    Words words;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank > 0) words = words + Words{":", "-n", "1"};
      words =
          words + Words{"sh", "-c", R"(echo $$ >"$0"; exec "$@")", PidFile(rank)} + commands[rank];
    }
    words = Words{"sh", "-c", R"(exec "$@" >"$0")", scratch_ / "output"} + UnderMpirun(1, words);
    result_ = std::async(std::launch::async, [words] { return RunProcess(words); });
  }
  Background(int ranks, const Words& command) : Background(std::vector(ranks, command)) {}

  ~Background() {
    if (result_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      for (int rank = 0; rank < ranks_; ++rank) Signal(rank, SIGKILL);
    }
    if (testing::Test::HasFailure()) std::cerr << OutputSoFar() << Result().errors;
  }

  void Signal(int rank, int signal) const {
    if (const pid_t pid = PidOf(rank); pid > 0) kill(pid, signal);
  }

  bool AllRanksAreGone() const {
    for (int rank = 0; rank < ranks_; ++rank) {
      std::string state = "Z";
      std::string skipped;
      std::ifstream(absl::StrCat("/proc/", PidOf(rank), "/stat")) >> skipped >> skipped >> state;
      if (state != "Z") return false;
    }
    return true;
  }

  std::string OutputSoFar() const { return ReadText(scratch_ / "output"); }
  // Waits for mpirun to end. The result has no output.
  const ProcessResult& Result() const { return result_.get(); }

 private:
  std::string PidFile(int rank) const { return scratch_ / absl::StrCat("pid", rank); }
  pid_t PidOf(int rank) const {
    pid_t pid = 0;
    std::ifstream(PidFile(rank)) >> pid;
    return pid;
  }

  const int ranks_;
  const ScratchFolder scratch_;
  std::shared_future<ProcessResult> result_;
};

}  // namespace troupe
