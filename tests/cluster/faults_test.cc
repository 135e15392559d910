// Several hosts, and ranks that die, stall, dawdle or disagree.

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <deque>

#include "comm/host_name.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/drivers/run.h"
#include "tests/cluster/background.h"

namespace troupe {
namespace {

namespace filesystem = std::filesystem;
using Clock = std::chrono::steady_clock;
using std::chrono::seconds;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

// What the documentation promises for --stall_timeout=2.
constexpr seconds kTimeToFail(2 + 5);

constexpr const char* kWaits = "actor '[^\n]*' waits for a ready slot of register '";

class FaultTest : public ClusterTest {
 protected:
  Words Run() const { return Words{"launcher/troupe", "run"} + JobWords(); }
  // With a thread for communication, the compute actors wait on registers.
  Words EndlessRun(const std::string& metrics) const {
    return Run() + Words{"--steps=100000000", "--stall_timeout=2", "--communication_thread",
                         "--metrics=" + metrics, "--crash_dir=" + metrics + ".crash"};
  }

  // `others` is a pattern for what the surviving ranks say of themselves.
  void ExpectToEnd(int victim, int signal, const std::string& words, const char* others) const {
    const std::string metrics = folder_ / absl::StrCat("metrics", victim);
    const Background run(3, EndlessRun(metrics));
    ASSERT_TRUE(Eventually([&] { return HasSteps(metrics); }));
    const Clock::time_point start = Clock::now();
    run.Signal(victim, signal);
    EXPECT_NE(run.Result().exit_status, 0);
    EXPECT_TRUE(Eventually([&] { return run.AllRanksAreGone(); }));
    EXPECT_LT(Clock::now() - start, kTimeToFail);
    EXPECT_THAT(run.Result().errors,
                AllOf(HasSubstr(absl::StrCat(words, " rank ", victim, " on ", HostName())),
                      ContainsRegex(others), Not(HasSubstr("lost rank 2"))));
  }
};

TEST_F(FaultTest, AKilledRankEndsTheRun) {
  // The report comes so soon that the actors may not have had to wait yet.
  for (const int victim : {1, 0}) ExpectToEnd(victim, SIGKILL, "lost", ":\n    .*stream 0");
}

TEST_F(FaultTest, AStoppedRankEndsTheRun) {
  for (const int victim : {1, 0}) ExpectToEnd(victim, SIGSTOP, "no heartbeat from", kWaits);
}

// Each delay outlasts the timeout, and the further two seconds that ranks may wait for each other.
TEST_F(FaultTest, SlownessRaisesNoAlarm) {
  const Words run = Run() + Words{"--steps=100", "--stall_timeout=1.5"};
  // Rank 1 is late to compile, because its job comes down a pipe.
  ASSERT_EQ(mkfifo((folder_ / "late.txtpb").c_str(), S_IRWXU), 0);
  Words late = run;
  late[2] = folder_ / "late.txtpb";
  const Background compiling({run, late});
  std::jthread writer([&] {
    std::ofstream stream(late[2]);
    std::this_thread::sleep_for(seconds(4));
    stream << job_.text;
  });
  // A step of rank 0 lasts until its metrics are read.
  ASSERT_EQ(mkfifo((folder_ / "metrics").c_str(), S_IRWXU), 0);
  const int metrics = open((folder_ / "metrics").c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK);
  fcntl(metrics, F_SETPIPE_SZ, 4096);
  const Background stepping(2, run + Words{"--metrics=" + folder_ / "metrics"});
  const Words saving =
      run + Words{"--checkpoint_dir=" + folder_ / "saved", "--checkpoint_every=10"};
  const Words slow_disk = {"env", "LD_PRELOAD=tests/cluster/slow_disk.so",
                           "ASAN_OPTIONS=detect_leaks=0:verify_asan_link_order=0"};
  const Background checkpointing({saving, slow_disk + saving});

  std::array<char, 4096> block{};
  EXPECT_TRUE(Eventually([&] { return read(metrics, block.data(), 1) == 1; }));
  std::this_thread::sleep_for(seconds(4));
  EXPECT_FALSE(stepping.AllRanksAreGone());
  EXPECT_TRUE(Eventually(
      [&] { return read(metrics, block.data(), block.size()) < 0 && stepping.AllRanksAreGone(); }));
  close(metrics);
  for (const Background* slow : {&compiling, &stepping, &checkpointing}) {
    EXPECT_EQ(slow->Result().exit_status, 0);
    EXPECT_THAT(slow->Result().errors, Not(ContainsRegex("heartbeat|lost|progress|waited")));
    EXPECT_THAT(slow->OutputSoFar(), HasSubstr("step 100/100"));
  }
  EXPECT_THAT(checkpointing.Result().errors, HasSubstr("the disk is slow"));
}

TEST_F(FaultTest, AJobThatIsSuspendedAsAWholeGoesOn) {
  const Background run(2, EndlessRun(folder_ / "metrics"));
  ASSERT_TRUE(Eventually([&] { return HasSteps(folder_ / "metrics"); }));
  for (const int rank : {0, 1}) run.Signal(rank, SIGSTOP);
  std::this_thread::sleep_for(seconds(3));
  for (const int rank : {0, 1}) run.Signal(rank, SIGCONT);
  run.Signal(1, SIGUSR1);
  EXPECT_EQ(run.Result().exit_status, 0) << run.Result().errors;
}

TEST_F(FaultTest, RanksThatStartDifferentlyAreRefusedBeforeStepOne) {
  TestJob other = job_;
  other.text += "seed: 5";
  for (auto& [name, tensor] : other.data) {
    tensor.values.resize(tensor.values.size() / 3);
    tensor.shape[0] /= 3;
  }
  const ScratchFolder elsewhere;
  other.WriteTo(elsewhere.path());
  Words other_job = Run();
  other_job[2] = elsewhere / "job.txtpb";
  const std::vector<std::pair<Words, std::string>> cases = {
      {other_job + Words{"--data_dir=" + folder_ / ""}, "different jobs"},
      {Run() + Words{"--zero=1"}, "different jobs or layouts"},
      {Run() + Words{"--stall_timeout=0"}, "different flags"},
      {Run() + Words{"--data_dir=" + elsewhere / ""}, "different amounts of data"},
      {Words{"launcher/troupe", "generate"} + JobWords(), "different commands: run and generate"},
      {Run() + Words{"--stall_timeout=-1"}, "--stall_timeout must be"}};
  std::deque<Background> runs;
  for (const auto& [second, words] : cases) runs.emplace_back(std::vector{Run(), second});
  for (size_t index = 0; index < cases.size(); ++index) {
    const Background& run = runs[index];
    const std::string& words = cases[index].second;
    EXPECT_EQ(run.Result().exit_status, 2) << words;
    EXPECT_THAT(run.Result().errors, HasSubstr(words));
    EXPECT_EQ(run.OutputSoFar(), "");
  }
}

TEST_F(FaultTest, TasksThatMpiHasNotJoinedAreRefused) {
  for (const char* name : {"SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "PMI_SIZE", "WORLD_SIZE"}) {
    const ProcessResult run =
        RunProcess(Words{"env", "SLURM_STEP_ID=0", absl::StrCat(name, "=4")} + Run());
    EXPECT_EQ(run.exit_status, 2);
    EXPECT_THAT(run.errors, HasSubstr(absl::StrCat(name, " is 4, but MPI sees 1 process")));
  }
  // A batch script, one task of a larger allocation, and an mpirun inside one.
  EXPECT_EQ(RunProcess(Words{"env", "SLURM_NTASKS=4", "SLURM_PROCID=0"} + Run()).exit_status, 0);
  EXPECT_EQ(
      RunProcess(Words{"env", "SLURM_NTASKS=4", "SLURM_STEP_NUM_TASKS=1"} + Run()).exit_status, 0);
  EXPECT_EQ(Background(2, Words{"env", "SLURM_NTASKS=4"} + Run()).Result().exit_status, 0);
}

class HostsTest : public FaultTest {
 protected:
  void SetUp() override {
    if (RunProcess(
            {"sh", "-c",
             "PATH=$PATH:/usr/sbin:/sbin unshare --net --mount --pid --fork --mount-proc sh -c "
             "'ip link add name one type veth peer name two && ip link add type bridge'"})
            .exit_status != 0) {
      GTEST_SKIP() << "network namespaces need root and iproute2";
    }
  }

  ProcessResult OnHosts(const std::string& hosts, Words run) const {
    run[0] = filesystem::absolute(run[0]);
    Words words = UnderMpirun(1, {});
    const auto mpirun =
        std::ranges::find_if(words, [](auto& it) { return it.ends_with("/mpirun"); });
    words.erase(mpirun + 1, words.end());
    words.insert(mpirun, {"tests/cluster/hosts.sh", folder_.path()});
    return RunProcess(words + Words{"--host", hosts} + run);
  }
};

TEST_F(HostsTest, ThreeHostsMatchOneRank) {
  const ProcessResult run = OnHosts(
      "alder:2,birch,cedar", Run() + Words{"--layout=data=2,tensor=2", "--save=" + folder_ / "end",
                                           "--metrics=" + folder_ / "metrics"});
  ASSERT_EQ(run.exit_status, 0) << run.errors;
  EXPECT_THAT(run.output, HasSubstr("on 4 ranks"));
  EXPECT_EQ(DifferenceFromOneRank(), "");
}

TEST_F(HostsTest, AHostThatIsCutOffEndsTheRun) {
  auto running = std::async(std::launch::async, [&] {
    return OnHosts("alder,birch,cedar",
                   EndlessRun(folder_ / "metrics") + Words{"--control_interface=eth0"});
  });
  EXPECT_TRUE(Eventually([&] { return HasSteps(folder_ / "metrics"); }));
  const Clock::time_point start = Clock::now();
  std::ofstream(folder_ / "cut").close();
  EXPECT_TRUE(Eventually([&] { return filesystem::exists(folder_ / "gone"); }));
  EXPECT_LT(Clock::now() - start, kTimeToFail);
  const ProcessResult run = running.get();
  EXPECT_EQ(run.exit_status, 1);
  EXPECT_THAT(run.errors, AllOf(HasSubstr("no heartbeat from rank 1 on birch"),
                                HasSubstr("rank 2 on cedar:"), ContainsRegex(kWaits)));
}

// Stands in for a host's GPUs, of which a rank sees `visible`.
struct FakeGpus final : CudaBackend {
  int device_count() const override { return std::ssize(visible); }
  absl::StatusOr<std::string> DeviceIdentity(int ordinal) const override {
    return visible[ordinal];
  }
  absl::StatusOr<std::unique_ptr<Device>> NewDevice(int ordinal) override {
    opened = visible[ordinal];
    return NewCpuDevice(1);
  }
  absl::StatusOr<std::unique_ptr<Transport>> NewNcclTransport(Transport& /*host*/, int ordinal,
                                                              bool shares_gpu) override {
    EXPECT_EQ(visible[ordinal], opened);
    if (shares_gpu) opened += " shared";
    return nullptr;
  }

  Words visible;
  std::string opened;
};

// With `hosts`, each rank's thread takes that name for its host.
Words OpenedGpus(const std::vector<Words>& visible, const Words& hosts = {}) {
  Words opened(visible.size());
  const absl::Status status = RunOnThreads(std::ssize(visible), [&](Transport& host) {
    if (!hosts.empty() && unshare(CLONE_NEWUTS) == 0) {
      EXPECT_EQ(sethostname(hosts[host.rank()].data(), hosts[host.rank()].size()), 0);
    }
    FakeGpus gpus;
    gpus.visible = visible[host.rank()];
    const auto rank = Rank::Open(host, gpus.visible.empty() ? nullptr : &gpus, {});
    opened[host.rank()] = gpus.opened;
    return rank.status();
  });
  return status.ok() ? opened : Words{std::string(status.message())};
}

TEST(GpuChoiceTest, RanksOfOneHostTakeItsGpusInTurn) {
  EXPECT_EQ(OpenedGpus({{"a", "b"}, {"a", "b"}, {"a", "b"}}), (Words{"a", "b", "a"}));
  EXPECT_EQ(OpenedGpus({{"a"}, {"b"}, {"c"}}), (Words{"a", "b", "c"})) << "each sees only its own";
  EXPECT_THAT(OpenedGpus({{"a"}, {}})[0],
              HasSubstr("ranks 0 and 1 have different kinds of device"));
}

TEST_F(HostsTest, RanksPickTheirGpuByLocalRank) {
  const Words alder = {"a0", "a1"};
  const Words birch = {"b0", "b1"};
  EXPECT_EQ(OpenedGpus({alder, birch, alder, birch}, {"alder", "birch", "alder", "birch"}),
            (Words{"a0", "b0", "a1", "b1"}));
  EXPECT_EQ(OpenedGpus({{"a0"}, {"a0"}, birch}, {"alder", "alder", "birch"}),
            (Words{"a0 shared", "a0 shared", "b0 shared"}));
}

}  // namespace
}  // namespace troupe
