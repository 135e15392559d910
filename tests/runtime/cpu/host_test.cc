#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "runtime/cpu/host_limits.h"
#include "runtime/cpu/threads.h"

namespace troupe {
namespace {

std::vector<int> Cores(int first, int count) {
  std::vector<int> cores(count);
  std::iota(cores.begin(), cores.end(), first);
  return cores;
}

TEST(ShareCores, UnboundRanksDivideTheHost) {
  const CoreShare share = ShareCores(std::vector(6, Cores(0, 18)), 5, 18);
  EXPECT_EQ(share.threads, 3);
  EXPECT_FALSE(share.spare_core);
  EXPECT_EQ(share.notice, "");
}

TEST(ShareCores, RanksShareOnlyWhereTheirMasksMeet) {
  const std::vector masks = {Cores(0, 8), Cores(8, 6), Cores(8, 6)};
  EXPECT_EQ(ShareCores(masks, 0, 14).threads, 7);
  EXPECT_TRUE(ShareCores(masks, 0, 14).spare_core);
  EXPECT_EQ(ShareCores(masks, 1, 14).threads, 3);
}

TEST(ShareCores, MoreRanksThanCoresGetOneThreadEach) {
  EXPECT_EQ(ShareCores(std::vector(5, Cores(0, 2)), 0, 2).threads, 1);
}

TEST(ShareCores, AQuotaCapsTheThreads) {
  EXPECT_EQ(ShareCores(std::vector(2, Cores(0, 64)), 0, 4).threads, 2);
}

TEST(ShareCores, NoticesOneCoreOfMany) {
  const std::vector masks = {Cores(0, 1), Cores(1, 1)};
  EXPECT_EQ(ShareCores(masks, 1, 16).notice,
            "this rank is bound to one core, and 14 of the host's 16 cores are unused; to use "
            "them, run mpirun with --bind-to none, or with --map-by slot:PE=8");
  EXPECT_EQ(ShareCores(masks, 1, 2).notice, "");
  EXPECT_EQ(ShareCores(masks, 1, 3).notice, "");
}

TEST(Host, HasCores) {
  const std::vector<int> cores = AffinityCores();
  EXPECT_FALSE(cores.empty());
  EXPECT_TRUE(std::ranges::is_sorted(cores));
  EXPECT_GE(HostCores(), 1);
}

class HostLimits : public testing::Test {
 protected:
  void SetUp() override {
    std::filesystem::remove_all(root_);
    Write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:  100 kB\n");
  }

  void Write(const std::string& path, const std::string& text) const {
    const std::filesystem::path file = root_ + "/" + path;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << text;
  }

  const std::string root_ = testing::TempDir() + "host_limits";
};

TEST_F(HostLimits, WithoutGroupsOnlyTheHostLimits) {
  EXPECT_EQ(AvailableHostBytes(root_).value(), 102400);
  EXPECT_EQ(ControlGroupCores(root_), std::nullopt);
  EXPECT_FALSE(AvailableHostBytes(root_ + "/missing").ok());
}

TEST_F(HostLimits, ReadsVersionTwoUpTheTree) {
  Write("proc/self/cgroup", "0::/pod/job\n");
  Write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  Write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/pod/job/cpuset.cpus.effective", "0-3,8,10-11\n");
  Write("sys/fs/cgroup/pod/memory.max", "5000\n");
  Write("sys/fs/cgroup/pod/memory.current", "3000\n");
  Write("sys/fs/cgroup/pod/memory.stat", "anon 2300\ninactive_file 500\nactive_file 200\n");
  EXPECT_EQ(AvailableHostBytes(root_).value(), 2700);
  EXPECT_EQ(ControlGroupCores(root_), 7);
  Write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(ControlGroupCores(root_), 3);
}

// A container sees its own group at the top, under a path that names it from outside.
TEST_F(HostLimits, ReadsVersionOneInAContainer) {
  Write("proc/self/cgroup", "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  Write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(AvailableHostBytes(root_).value(), 2500);
  EXPECT_EQ(ControlGroupCores(root_), std::nullopt);
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
  EXPECT_EQ(ControlGroupCores(root_), 2);
}

}  // namespace
}  // namespace troupe
