// Each test starts this same program under mpirun.
#include "comm/mpi_transport.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <thread>

#include "base/host_stream.h"
#include "comm/host_collectives.h"
#include "tests/comm/subprocess.h"

namespace troupe {
namespace {

using testing::HasSubstr;

class MpiTransportTest : public testing::Test {
 protected:
  void SetUp() override {
#ifdef __SANITIZE_THREAD__
    GTEST_SKIP() << "Open MPI is not built for ThreadSanitizer";
#endif
  }

  static ProcessResult RunUnderMpirun(int ranks, const std::string& tests) {
    const std::string self = std::filesystem::read_symlink("/proc/self/exe");
    return RunProcess(UnderMpirun(ranks, {self, "--gtest_filter=" + tests}));
  }

  static void ExpectToPass(int ranks, const std::string& tests) {
    const ProcessResult result = RunUnderMpirun(ranks, tests);
    EXPECT_EQ(result.exit_status, 0) << result.output << result.errors;
    EXPECT_THAT(result.output, HasSubstr("[       OK ]"));
  }

  static std::string ThisTest() {
    return absl::StrCat("MpiTransportTest.",
                        testing::UnitTest::GetInstance()->current_test_info()->name());
  }
};

TEST_F(MpiTransportTest, PassesTheTransportTestsOnOneRank) { ExpectToPass(1, "TransportTest.*"); }
TEST_F(MpiTransportTest, PassesTheTransportTestsOnTwoRanks) { ExpectToPass(2, "TransportTest.*"); }
TEST_F(MpiTransportTest, PassesTheTransportTestsOnFiveRanks) { ExpectToPass(5, "TransportTest.*"); }

TEST_F(MpiTransportTest, StartsOnceAndTakesCallsFromAnotherThread) {
  if (!LaunchedByMpi()) return ExpectToPass(2, ThisTest());
  const std::unique_ptr<Transport> transport = NewMpiTransport().value();
  EXPECT_EQ(transport->size(), 2);
  EXPECT_EQ(NewMpiTransport().status().code(), absl::StatusCode::kFailedPrecondition);
  std::thread([&] { EXPECT_TRUE(AgreeOn(*transport, absl::OkStatus()).ok()); }).join();
}

TEST_F(MpiTransportTest, AbortEndsRanksThatAreBlocked) {
  if (!LaunchedByMpi()) {
    const ProcessResult result = RunUnderMpirun(3, ThisTest());
    EXPECT_EQ(result.exit_status, 1);
    EXPECT_THAT(result.errors, HasSubstr("rank 1 failed: disk full"));
    return;
  }
  const std::unique_ptr<Transport> transport = NewMpiTransport().value();
  const std::jthread watchdog([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    if (transport->rank() == 1) transport->Abort(absl::DataLossError("disk full"));
  });
  // Everyone receives, and no one sends.
  HostStream stream;
  char byte = 0;
  const Transport::Message receive = {(transport->rank() + 1) % 3, &byte, 1};
  FAIL() << "returned " << transport->Exchange({}, {&receive, 1}, stream);
}

}  // namespace
}  // namespace troupe
