// Most tests start this same program under mpirun, because only processes can share a GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <thread>

#include "comm/mpi_transport.h"
#include "comm/pieces.h"
#include "comm/thread_transport.h"
#include "tests/comm/subprocess.h"
#include "tests/runtime/cuda/gpu_test.h"

namespace troupe {
namespace {

using testing::ElementsAre;

constexpr int kRanks = 3;

struct Rank {
  Rank(CudaBackend& backend, Transport& host)
      : index(host.rank()),
        device(backend.NewDevice(index % backend.device_count()).value()),
        stream(device->NewStream(Device::StreamRole::kTransfer).value()),
        nccl(backend
                 .NewNcclTransport(host, index % backend.device_count(),
                                   host.size() > backend.device_count())
                 .value()) {}

  Transport::GroupId Connect(const Transport::Group& group) const {
    return nccl->Connect({&group, 1}, {}).value().at(0);
  }
  Buffer Put(const std::vector<int32_t>& values) const { return Upload(*device, *stream, values); }
  std::vector<int32_t> Get(const Buffer& buffer, int64_t count) const {
    return Download<int32_t>(*stream, buffer, count);
  }

  int index;
  std::unique_ptr<Device> device;
  std::unique_ptr<Stream> stream;
  std::unique_ptr<Transport> nccl;
};

std::vector<int32_t> Sequence(int64_t first, int64_t count, int32_t factor) {
  std::vector<int32_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>((first + i) * factor);
  return values;
}

class NcclTest : public GpuTest {
 protected:
  void OnProcesses(const std::function<void(const Rank&)>& body) {
    if (LaunchedByMpi()) {
      const auto host = NewMpiTransport().value();
      return body(Rank(*backend_, *host));
    }
    const std::string filter = absl::StrCat(
        "--gtest_filter=NcclTest.", testing::UnitTest::GetInstance()->current_test_info()->name());
    const ProcessResult result =
        RunProcess(UnderMpirun(kRanks, {std::filesystem::read_symlink("/proc/self/exe"), filter}));
    EXPECT_EQ(result.exit_status, 0) << result.output << result.errors;
    EXPECT_THAT(result.output, testing::HasSubstr("[       OK ]"));
  }
};

TEST_F(NcclTest, ConnectsOverlappingGroupsListedInAnyOrder) {
  OnProcesses([](const Rank& rank) {
    // In the order given, each rank would wait for the next.
    const int next = (rank.index + 1) % kRanks;
    const int previous = (rank.index + kRanks - 1) % kRanks;
    const std::vector<Transport::Group> groups = {
        {rank.index, next}, {previous, rank.index}, {rank.index}};
    const auto ids = rank.nccl->Connect(groups, {}).value();
    EXPECT_EQ(rank.nccl->Connect(groups, {}).value(), ids);

    for (int leader = 0; leader < kRanks; ++leader) {
      if (leader == next) continue;
      const Buffer value = rank.Put({rank.index});
      ASSERT_EQ(rank.nccl->AllReduce(ids[leader == rank.index ? 0 : 1], value.get(), value.get(), 1,
                                     DType::kI32, *rank.stream),
                absl::OkStatus());
      EXPECT_THAT(rank.Get(value, 1), ElementsAre(leader + (leader + 1) % kRanks));
    }
  });
}

TEST_F(NcclTest, GivesTheBackgroundItsOwnCommunicator) {
  OnProcesses([](const Rank& rank) {
    const Transport::Group all = {0, 1, 2};
    const Transport::GroupId foreground = rank.Connect(all);
    const Transport::GroupId background = rank.nccl->ConnectBackground({&all, 1}).value().at(0);
    EXPECT_NE(background, foreground);
    const auto other = rank.device->NewStream(Device::StreamRole::kTransfer).value();
    const Buffer bulk = Upload<int32_t>(*rank.device, *other, {10 * rank.index});
    const Buffer urgent = rank.Put({rank.index});
    ASSERT_EQ(rank.nccl->AllReduce(background, bulk.get(), bulk.get(), 1, DType::kI32, *other),
              absl::OkStatus());
    ASSERT_EQ(
        rank.nccl->AllReduce(foreground, urgent.get(), urgent.get(), 1, DType::kI32, *rank.stream),
        absl::OkStatus());
    EXPECT_THAT(rank.Get(urgent, 1), ElementsAre(3));
    EXPECT_THAT(Download<int32_t>(*other, bulk, 1), ElementsAre(30));
  });
}

TEST_F(NcclTest, ScattersAndGathersEvenUnevenAndEmptyPieces) {
  OnProcesses([](const Rank& rank) {
    const Transport::Group members = {2, 0, 1};
    const Transport::GroupId group = rank.Connect(members);
    const int64_t member = std::ranges::find(members, rank.index) - members.begin();
    for (const Shape& counts : std::vector<Shape>{{4, 4, 4}, {5, 1, 3}, {2, 0, 7}, {0, 0, 0}}) {
      const int64_t first = Total(std::span(counts).first(member));
      const Buffer whole = rank.Put(Sequence(0, Total(counts), rank.index + 1));
      const Buffer piece = rank.Put(std::vector<int32_t>(counts[member]));
      ASSERT_EQ(rank.nccl->ReduceScatter(group, whole.get(), piece.get(), counts, DType::kI32,
                                         *rank.stream),
                absl::OkStatus());
      EXPECT_EQ(rank.Get(piece, counts[member]), Sequence(first, counts[member], 1 + 2 + 3));
      ASSERT_EQ(
          rank.nccl->AllGather(group, piece.get(), whole.get(), counts, DType::kI32, *rank.stream),
          absl::OkStatus());
      EXPECT_EQ(rank.Get(whole, Total(counts)), Sequence(0, Total(counts), 1 + 2 + 3));
    }
  });
}

TEST_F(NcclTest, ExchangesCrossingMessagesWhileAnotherRankHasNone) {
  OnProcesses([](const Rank& rank) {
    constexpr int64_t kCount = 1 << 20;  // More than NCCL buffers.
    const int peer = 1 - rank.index;
    const std::vector<int> peers = peer < 0 ? std::vector<int>() : std::vector<int>{peer};
    ASSERT_EQ(rank.nccl->Connect({}, peers).status(), absl::OkStatus());
    if (peers.empty()) return;
    const Buffer mine = rank.Put(Sequence(rank.index, kCount, 1));
    const Buffer theirs = rank.Put(std::vector<int32_t>(kCount));
    const Transport::Message send = {peer, mine.get(), kCount * sizeof(int32_t)};
    const Transport::Message receive = {peer, theirs.get(), kCount * sizeof(int32_t)};
    ASSERT_EQ(rank.nccl->Exchange({&send, 1}, {&receive, 1}, *rank.stream), absl::OkStatus());
    EXPECT_TRUE(rank.Get(theirs, kCount) == Sequence(peer, kCount, 1));
  });
}

TEST_F(NcclTest, AbortFreesAThreadThatWaitsOnAnotherGpu) {
  if (backend_->device_count() < 2) GTEST_SKIP() << "needs two GPUs";
  const auto hosts = NewThreadTransports(2);
  const auto run = [&](Transport& host) {
    const Rank rank(*backend_, host);
    const Buffer value = rank.Put({1});
    const Transport::GroupId group = rank.Connect({0, 1});
    const auto reduce = [&] {
      return rank.nccl->AllReduce(group, value.get(), value.get(), 1, DType::kI32, *rank.stream);
    };
    if (rank.index == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
      rank.nccl->Abort(absl::DataLossError("disk full"));
    } else if (reduce().ok()) {
      rank.stream->Synchronize().IgnoreError();
    }
    EXPECT_EQ(reduce(), absl::AbortedError("disk full"));
  };
  const std::jthread other([&] { run(*hosts[1]); });
  run(*hosts[0]);
}

}  // namespace
}  // namespace troupe
