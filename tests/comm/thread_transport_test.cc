#include "comm/thread_transport.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <thread>

#include "base/host_stream.h"
#include "tests/actor/allocation_counter.h"
#include "tests/actor/deferred_stream.h"
#include "tests/comm/ranks.h"

namespace troupe {
namespace {

using Message = Transport::Message;
using testing::Each;
using testing::HasSubstr;

absl::Status AllReduce(Transport& transport, Transport::GroupId group, std::span<float> values,
                       Stream& stream) {
  return transport.AllReduce(group, values.data(), values.data(), std::ssize(values), DType::kF32,
                             stream);
}

absl::Status PassRoundTheRing(Transport& transport, std::span<float> outgoing,
                              std::span<float> incoming, Stream& stream) {
  const Message send = {(transport.rank() + 1) % transport.size(), outgoing.data(),
                        4 * std::ssize(outgoing)};
  const Message receive = {(transport.rank() + transport.size() - 1) % transport.size(),
                           incoming.data(), 4 * std::ssize(incoming)};
  return transport.Exchange({&send, 1}, {&receive, 1}, stream);
}

// What each of two ranks gets from `call`, which is given room for eight floats.
std::array<absl::Status, 2> ResultsOf(
    const std::function<absl::Status(Transport&, Transport::GroupId, std::span<float>, Stream&)>&
        call) {
  std::array<absl::Status, 2> results;
  OnThreads(2, [&](Transport& transport) {
    HostStream stream;
    std::vector<float> values(8);
    results[transport.rank()] = call(transport, ConnectEveryone(transport), values, stream);
  });
  return results;
}

TEST(ThreadTransportTest, AddsInTheGroupsOrder) {
  OnThreads(3, [](Transport& transport) {
    HostStream stream;
    const auto sum_in = [&](const Transport::Group& group) {
      float value = std::array{1.0F, 1e30F, -1e30F}[transport.rank()];
      EXPECT_TRUE(AllReduce(transport, Connect(transport, group), {&value, 1}, stream).ok());
      return value;
    };
    EXPECT_EQ(sum_in({0, 1, 2}), 0);
    EXPECT_EQ(sum_in({2, 1, 0}), 1);
  });
}

TEST(ThreadTransportTest, FollowsTheWorkQueuedOnADeviceStream) {
  OnThreads(3, [](Transport& transport) {
    const Transport::GroupId group = ConnectEveryone(transport);
    std::vector<float> values(100);
    std::vector<float> received(100);
    DeferredStream stream;
    for (int round = 0; round < 50; ++round) {
      stream.Queue([&, round] { std::ranges::fill(values, round); });
      EXPECT_TRUE(AllReduce(transport, group, values, stream).ok());
      stream.Queue([&] { std::ranges::fill(values, values.back() + 1); });
      EXPECT_TRUE(PassRoundTheRing(transport, values, received, stream).ok());
      stream.Queue([&, round] { EXPECT_THAT(received, Each(3 * round + 1)); });
    }
  });
}

TEST(ThreadTransportTest, CollectivesOfOtherSizesFail) {
  for (const absl::Status& status :
       ResultsOf([](Transport& transport, auto group, std::span<float> values, Stream& stream) {
         return AllReduce(transport, group, values.subspan(transport.rank()), stream);
       })) {
    EXPECT_EQ(status, absl::InternalError("rank 0 calls all-reduce on F32 pieces of [4, 4], but "
                                          "rank 1 calls all-reduce on F32 pieces of [4, 3]"));
  }
}

TEST(ThreadTransportTest, CollectivesOfOtherKindsFail) {
  for (const absl::Status& status :
       ResultsOf([](Transport& transport, auto group, std::span<float> values, Stream& stream) {
         if (transport.rank() == 0) return AllReduce(transport, group, values, stream);
         const std::array<int64_t, 2> counts = {4, 4};
         return transport.AllGather(group, &values[4], values.data(), counts, DType::kF32, stream);
       })) {
    EXPECT_THAT(status.ToString(), HasSubstr("but rank 1 calls all-gather"));
  }
}

TEST(ThreadTransportTest, AMessageOfAnotherSizeFailsAtBothEnds) {
  const auto results =
      ResultsOf([](Transport& transport, auto /*group*/, std::span<float> values, Stream& stream) {
        if (transport.rank() == 0) return PassRoundTheRing(transport, values, {}, stream);
        return PassRoundTheRing(transport, {}, values.first(2), stream);
      });
  EXPECT_EQ(results[0].code(), absl::StatusCode::kAborted);
  EXPECT_EQ(results[1], absl::InternalError("rank 0 sends 32 bytes where 8 are expected"));
}

TEST(ThreadTransportTest, CallsThatCanNeverMeetFailInsteadOfHanging) {
  for (const absl::Status& status :
       ResultsOf([](Transport& transport, auto group, std::span<float> values, Stream& stream) {
         if (transport.rank() == 0) return AllReduce(transport, group, values, stream);
         return PassRoundTheRing(transport, values, {}, stream);
       })) {
    EXPECT_THAT(status.ToString(), HasSubstr("deadlock"));
  }
}

TEST(ThreadTransportTest, WaitingForARankThatHasLeftFails) {
  const auto results =
      ResultsOf([](Transport& transport, auto group, std::span<float> values, Stream& stream) {
        return transport.rank() == 0 ? AllReduce(transport, group, values, stream)
                                     : absl::OkStatus();
      });
  EXPECT_THAT(results[0].ToString(), HasSubstr("deadlock"));
}

TEST(ThreadTransportTest, AStreamsErrorInOneRankFailsTheOthers) {
  const auto results =
      ResultsOf([](Transport& transport, auto group, std::span<float> values, Stream& stream) {
        // Only rank 0 has an element to add, and the host cannot add these.
        return transport.AllReduce(group, values.data(), values.data(), 1, DType::kBool, stream);
      });
  EXPECT_EQ(results[0].code(), absl::StatusCode::kUnimplemented);
  EXPECT_EQ(results[1], absl::AbortedError("rank 0 failed: cannot sum BOOL values"));
}

// Ranks free their buffers as soon as a call fails, so the sanitizers see any later use by a peer.
TEST(ThreadTransportTest, AnAbortAtAnyMomentEndsEveryCall) {
  const absl::Status expected = absl::AbortedError("rank 1 failed: disk full");
  for (int delay = 0; delay < 100; ++delay) {
    const auto transports = NewThreadTransports(3);
    std::vector<std::jthread> threads;
    for (const auto& transport : transports) {
      threads.emplace_back([&] {
        HostStream stream;
        const Transport::GroupId group = ConnectEveryone(*transport);
        absl::Status status;
        while (status.ok()) {
          std::vector<float> values(5000);
          std::vector<float> received(5000);
          status = AllReduce(*transport, group, values, stream);
          if (status.ok()) status = PassRoundTheRing(*transport, values, received, stream);
        }
        EXPECT_EQ(status, expected);
        EXPECT_EQ(AllReduce(*transport, group, {}, stream), expected);
      });
    }
    std::this_thread::sleep_for(std::chrono::microseconds(10 * delay));
    transports[1]->Abort(absl::DataLossError("disk full"));
    transports[2]->Abort(absl::AbortedError("an effect"));
  }
}

TEST(ThreadTransportTest, NoCallAllocates) {
  std::vector<int64_t> allocations;
  allocations.reserve(2);
  std::barrier everyone(3, [&]() noexcept { allocations.push_back(AllocationCount()); });
  OnThreads(3, [&](Transport& transport) {
    HostStream stream;
    const Transport::GroupId group = ConnectEveryone(transport);
    const std::array<int64_t, 3> counts = {2, 2, 2};
    std::array<float, 6> whole{};
    std::array<float, 2> piece{};
    everyone.arrive_and_wait();
    absl::Status status = AllReduce(transport, group, whole, stream);
    status.Update(transport.ReduceScatter(group, &whole, &piece, counts, DType::kF32, stream));
    status.Update(transport.AllGather(group, &piece, &whole, counts, DType::kF32, stream));
    status.Update(PassRoundTheRing(transport, piece, std::span(whole).first(2), stream));
    everyone.arrive_and_wait();
    EXPECT_EQ(status, absl::OkStatus());
  });
  EXPECT_EQ(allocations[1], allocations[0]);
}

}  // namespace
}  // namespace troupe
