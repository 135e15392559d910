// Whole runs on emulated GPUs: what they plan, say, and do when a link fails.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "job/kinds/layers.h"
#include "job/plan/plan.h"
#include "runtime/cpu/threads.h"
#include "runtime/observe/kernel_tally.h"
#include "tests/comm/subprocess.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

using emulator::Counts;
using testing::AllOf;
using testing::HasSubstr;

// Its attention's backward pass asks for 65 MiB of workspace, and all else takes little.
TestJob LongContext() {
  return Trained(Gpt({.batch = 4, .time = 2048, .width = 16, .heads = 2, .layers = 1}),
                 "precision: BF16");
}

proto::Plan PlanWithin(const TestJob& job, int64_t memory_limit) {
  Target target = kGpu;
  target.memory_limit = memory_limit;
  return PlanOf(job, 1, "", target);
}

int64_t AttentionWorkspace(const proto::Plan& plan) {
  return OwnWorkspaceBytes(plan, Kernels(plan, ops::kAttentionBackward).at(0).kernel());
}

// `troupe run` on emulated GPUs. `prefix` may set variables, and start it under mpirun.
ProcessResult RunCommand(const TestJob& job, std::vector<std::string> prefix,
                         const std::vector<std::string>& flags = {}) {
  const ScratchFolder folder;
  job.WriteTo(folder.path());
  prefix.insert(prefix.begin(), {"env", "TROUPE_CUDA_PLUGIN=" + EmulatedGpus::PluginPath()});
  prefix.insert(prefix.end(), {"launcher/troupe", "run", folder / "job.txtpb", "--device=cuda",
                               "--load=" + folder / "start.safetensors"});
  prefix.insert(prefix.end(), flags.begin(), flags.end());
  return RunProcess(prefix);
}

int Occurrences(const std::string& text, const std::string& part) {
  return static_cast<int>(std::vector<std::string>(absl::StrSplit(text, part)).size()) - 1;
}

TEST(Workspace, ShrinksOnlyAsFarAsTheMemoryLimitNeeds) {
  const TestJob job = LongContext();
  const proto::Plan free = PlanWithin(job, INT64_MAX);
  ASSERT_GT(AttentionWorkspace(free), 64 << 20);
  EXPECT_EQ(AttentionWorkspace(PlanWithin(job, PeakBytes(free))), AttentionWorkspace(free));

  const int64_t limit = PeakBytes(free) - (20 << 20);
  const proto::Plan tight = PlanWithin(job, limit);
  EXPECT_EQ(PeakBytes(tight), limit);
  EXPECT_EQ(AttentionWorkspace(tight), AttentionWorkspace(free) - (20 << 20));

  // What fitted without a workspace of its own still fits.
  const int64_t least = PeakBytes(free) - free.memory().own_workspace_bytes();
  EXPECT_EQ(PeakBytes(PlanWithin(job, least)), least);
  EXPECT_EQ(AttentionWorkspace(PlanWithin(job, least)), 0);
  EXPECT_EQ(PlanOf(job).memory().own_workspace_bytes(), 0);  // On a CPU.
}

TEST(Workspace, OfAnOpOverlapsNothingLiveAndSlicesChangeNoBit) {
  SKIP_WITHOUT_EMULATOR();
  const TestJob job = LongContext();
  const auto run = [&](int64_t memory_bytes) {
    const EmulatedGpus gpus({.memory_bytes = memory_bytes});
    RunResult result = RunJob(job, 1, On(gpus, {.steps = 1})).value();
    return std::pair(std::move(result), gpus.Count(&Counts::library_calls));
  };
  const auto [whole, calls] = run(int64_t{1} << 30);
  // Plans take three quarters of so small a GPU.
  const auto [sliced, more_calls] = run((PeakBytes(PlanOf(job, 1, "", kGpu)) - (20 << 20)) / 3 * 4);
  EXPECT_EQ(more_calls, calls + 1);
  EXPECT_EQ(Difference(sliced, whole, 0), "");
  EXPECT_EQ(Difference(whole, RunJob(job, 1, {.steps = 1}).value(), 0.05), "");
}

TEST(KernelTally, CountsTheLaunchesOfAStep) {
  SKIP_WITHOUT_EMULATOR();
  for (const TestJob& job :
       {Trained(Gpt({.batch = 4, .time = 130, .width = 32, .layers = 1, .dropout = 0.1}),
                "precision: BF16 micro_batches: 2"),
        Trained(Gpt()), Trained(GatedModel(true, 1001), "precision: BF16"),
        Trained(ResidualNetwork()), Trained(ResidualNetwork(), "precision: BF16")}) {
    const auto launches_in = [&](int64_t steps) {
      const EmulatedGpus gpus;
      EXPECT_EQ(RunJob(job, 1, On(gpus, {.steps = steps})).status(), absl::OkStatus());
      return gpus.Count(&Counts::launched) + gpus.Count(&Counts::replayed);
    };
    int64_t planned = 0;
    for (const KernelTally& tally : TallyKernels(PlanOf(job, 1, "", kGpu), DeviceKind::kCuda))
      planned += tally.launches;
    EXPECT_EQ(planned, launches_in(2) - launches_in(1));
  }
}

TEST(KernelTally, CountsBytesAndSaysWhatLeavesTheTensorCores) {
  const auto tally_of = [](const std::string& kind, const std::string& settings) {
    const proto::Plan plan = PlanOf(Trained(Gpt({.width = 32}), settings), 1, "", kGpu);
    const std::vector<KernelTally> all = TallyKernels(plan, DeviceKind::kCuda);
    return all.at(std::ranges::find(all, kind, &KernelTally::kind) - all.begin());
  };
  // Two layers read q, k and v and write y, each 8 x 6 x 32, and a log-sum-exp for 4 heads.
  const KernelTally attention = tally_of("attention", "precision: BF16");
  EXPECT_EQ(attention.bytes, 2 * 8 * 6 * (4 * 32 * 2 + 4 * 4));
  EXPECT_TRUE(attention.library && attention.tensor_cores);
  EXPECT_FALSE(tally_of("attention", "precision: TF32").tensor_cores);
  EXPECT_TRUE(tally_of("matmul", "precision: TF32").tensor_cores);
  EXPECT_FALSE(tally_of("matmul", "").tensor_cores);
  EXPECT_THAT(PlanOf(Trained(Gpt(), "precision: TF32"), 1, "", kGpu).notice(),
              testing::ElementsAre(HasSubstr("attention runs without tensor cores in TF32")));
}

TEST(GpuCommand, SaysItsLibrariesAndEachFallbackOnceForAllLayersAndRanks) {
  SKIP_WITHOUT_EMULATOR();
  const TestJob job = Trained(Gpt(), "precision: BF16");
  const ProcessResult result = RunCommand(job, UnderMpirun(2, {}));
  ASSERT_EQ(result.exit_status, 0) << result.errors;
  EXPECT_THAT(result.output, AllOf(HasSubstr("GPU 0, emulated; CUDA "), HasSubstr(", cuDNN 9.")));
  EXPECT_EQ(Occurrences(result.errors, "the GPUs are emulated"), 1) << result.errors;
  EXPECT_EQ(Occurrences(result.errors, "without tensor cores, because its width is no multiple"),
            1);

  const ProcessResult strict = RunCommand(job, {"TROUPE_FORBID_FALLBACKS=1"});
  EXPECT_EQ(strict.exit_status, 2);
  EXPECT_THAT(strict.errors, HasSubstr("its width is no multiple of 8"));
}

TEST(GpuCommand, SaysWhenARankIsBoundToOneCore) {
  SKIP_WITHOUT_EMULATOR();
  if (HostCores() < 2) GTEST_SKIP() << "needs two cores";
  const ProcessResult result =
      RunCommand(Trained(Gpt()), {"taskset", "-c", std::to_string(AffinityCores()[0])});
  EXPECT_EQ(result.exit_status, 0);
  EXPECT_THAT(result.errors, HasSubstr("--bind-to none"));
}

TEST(GpuCommand, AFailedLinkEndsAllRanksWithAReport) {
  SKIP_WITHOUT_EMULATOR();
  // While the ranks connect, and in the middle of training.
  for (const std::string operation : {"1", "8"}) {
    const std::string setting = "TROUPE_EMULATOR=failing_operation=" + operation;
    std::vector<std::string> processes = UnderMpirun(2, {});
    processes.insert(processes.begin(), setting);
    for (const ProcessResult& result :
         {RunCommand(Trained(Gpt()), processes, {"--steps=50"}),
          RunCommand(Trained(Gpt()), {setting}, {"--steps=50", "--ranks=2"})}) {
      EXPECT_EQ(result.exit_status, 1) << result.errors;
      EXPECT_EQ(Occurrences(result.errors, "there was a network error"), 1) << result.errors;
    }
  }
}

}  // namespace
}  // namespace troupe
