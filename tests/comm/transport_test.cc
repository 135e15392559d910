// What every transport must do. These run on threads here, and mpi_transport_test.cc runs them
// again under mpirun.
#include "comm/transport.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <string>

#include "base/host_stream.h"
#include "comm/host_collectives.h"
#include "comm/pieces.h"
#include "tests/comm/ranks.h"

namespace troupe {
namespace {

using Group = Transport::Group;
using Message = Transport::Message;

// On both sides of the size at which the MPI transport changes its method.
constexpr std::array<int64_t, 5> kCounts = {0, 1, 7, 3000, 300'001};

// Whole numbers, so that sums are exact in any order.
template <typename T = float>
std::vector<T> ValuesOf(int rank, int64_t count) {
  std::vector<T> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<T>((rank + 1) * (i % 1009) - rank);
  return values;
}

template <typename T = float>
std::vector<T> SumOf(const Group& group, int64_t count) {
  std::vector<T> total(count);
  for (const int rank : group) {
    std::ranges::transform(total, ValuesOf<T>(rank, count), total.begin(), std::plus());
  }
  return total;
}

Group Descending(const Transport& transport) {
  Group group(transport.size());
  std::iota(group.rbegin(), group.rend(), 0);
  return group;
}

int MemberOf(const Transport& transport, const Group& group) {
  return static_cast<int>(std::ranges::find(group, transport.rank()) - group.begin());
}

// The second piece is empty, and no two others are alike.
std::vector<int64_t> UnevenCounts(size_t members, int64_t largest) {
  std::vector<int64_t> counts;
  for (int member = 0; member < members; ++member) {
    counts.push_back(member == 1 ? 0 : largest / (member + 1));
  }
  return counts;
}

template <typename T>
void ExpectAllReduceToSum(Transport& transport, DType dtype) {
  HostStream stream;
  const Group group = Descending(transport);
  const Transport::GroupId id = Connect(transport, group);
  for (const int64_t count : kCounts) {
    std::vector<T> input = ValuesOf<T>(transport.rank(), count);
    std::vector<T> output(count, T{-1});
    EXPECT_TRUE(transport.AllReduce(id, input.data(), output.data(), count, dtype, stream).ok());
    EXPECT_EQ(output, SumOf<T>(group, count));
    EXPECT_EQ(input, ValuesOf<T>(transport.rank(), count));
    EXPECT_TRUE(transport.AllReduce(id, input.data(), input.data(), count, dtype, stream).ok());
    EXPECT_EQ(input, output);
  }
}

TEST(TransportTest, AllReduceSumsEachDtypeInAndOutOfPlace) {
  OnEveryRank([](Transport& transport) {
    ExpectAllReduceToSum<float>(transport, DType::kF32);
    ExpectAllReduceToSum<int32_t>(transport, DType::kI32);
    ExpectAllReduceToSum<int64_t>(transport, DType::kI64);
  });
}

TEST(TransportTest, AllReduceGivesTheSameBitsToAllAndEachTime) {
  OnEveryRank([](Transport& transport) {
    HostStream stream;
    const Transport::GroupId id = ConnectEveryone(transport);
    std::mt19937 random(transport.rank());
    for (const int64_t count : {1000, 50'000}) {
      std::vector<float> input(count);
      for (float& value : input) value = std::uniform_real_distribution<float>(-1, 1)(random);
      std::vector<std::string> totals(2, std::string(count * sizeof(float), '\0'));
      for (std::string& total : totals) {
        EXPECT_TRUE(
            transport.AllReduce(id, input.data(), total.data(), count, DType::kF32, stream).ok());
      }
      EXPECT_EQ(std::ranges::count(AllGatherStrings(transport, totals[0]).value(), totals[1]),
                transport.size());
    }
  });
}

TEST(TransportTest, ReduceScatterGivesUnevenPiecesInTheGroupsOrder) {
  OnEveryRank([](Transport& transport) {
    HostStream stream;
    const Group group = Descending(transport);
    const Transport::GroupId id = Connect(transport, group);
    const int member = MemberOf(transport, group);
    for (const int64_t largest : kCounts) {
      const std::vector<int64_t> counts = UnevenCounts(group.size(), largest);
      const std::vector<float> input = ValuesOf(transport.rank(), Total(counts));
      std::vector<float> output(counts[member], -1);
      EXPECT_TRUE(
          transport.ReduceScatter(id, input.data(), output.data(), counts, DType::kF32, stream)
              .ok());
      const std::vector<float> total = SumOf(group, Total(counts));
      const auto first = total.begin() + Total(std::span(counts).first(member));
      EXPECT_EQ(output, std::vector(first, first + counts[member]));
    }
  });
}

TEST(TransportTest, AllGatherJoinsUnevenPiecesInAndOutOfPlace) {
  OnEveryRank([](Transport& transport) {
    HostStream stream;
    const Group group = Descending(transport);
    const Transport::GroupId id = Connect(transport, group);
    const int member = MemberOf(transport, group);
    for (const int64_t largest : kCounts) {
      const std::vector<int64_t> counts = UnevenCounts(group.size(), largest);
      std::vector<int16_t> expected;
      for (size_t giver = 0; giver < group.size(); ++giver) {
        std::ranges::copy(ValuesOf<int16_t>(group[giver], counts[giver]),
                          std::back_inserter(expected));
      }
      const std::vector<int16_t> input = ValuesOf<int16_t>(transport.rank(), counts[member]);
      for (const bool in_place : {false, true}) {
        std::vector<int16_t> output(expected.size(), -1);
        int16_t* own_piece = output.data() + Total(std::span(counts).first(member));
        if (in_place) std::ranges::copy(input, own_piece);
        const int16_t* source = in_place ? own_piece : input.data();
        EXPECT_TRUE(
            transport.AllGather(id, source, output.data(), counts, DType::kBF16, stream).ok());
        EXPECT_EQ(output, expected);
      }
    }
  });
}

TEST(TransportTest, ConnectsOverlappingGroupsThatEachRankListsInItsOwnOrder) {
  OnEveryRank([](Transport& transport) {
    HostStream stream;
    std::vector<Group> groups = {{transport.rank()}};
    for (int first = 0; first < transport.size(); ++first) {
      for (int second = 0; second < transport.size(); ++second) {
        if ((first == transport.rank()) != (second == transport.rank())) {
          groups.push_back({first, second});
        }
      }
    }
    std::vector<Group> shuffled = groups;
    std::ranges::shuffle(shuffled, std::mt19937(transport.rank()));
    const std::vector<Transport::GroupId> ids = transport.Connect(shuffled, {}).value();
    EXPECT_EQ(transport.Connect(shuffled, {}).value(), ids);
    for (const Group& group : groups) {
      const Transport::GroupId id = ids[std::ranges::find(shuffled, group) - shuffled.begin()];
      const int rank = transport.rank();
      Group gathered(group.size());
      const std::vector<int64_t> counts(group.size(), 1);
      EXPECT_TRUE(
          transport.AllGather(id, &rank, gathered.data(), counts, DType::kI32, stream).ok());
      EXPECT_EQ(gathered, group);
    }
  });
}

TEST(TransportTest, ExchangeCrossesSendsBetweenAllPairs) {
  OnEveryRank([](Transport& transport) {
    HostStream stream;
    const int rank = transport.rank();
    for (const int64_t scale : kCounts) {
      const auto count = [&](int from, int to) { return scale * ((2 * from + to) % 3); };
      std::vector<float> outgoing = ValuesOf(rank, 2 * scale);
      std::vector<std::vector<float>> incoming(transport.size());
      std::vector<Message> sends;
      std::vector<Message> receives;
      for (int peer = 0; peer < transport.size(); ++peer) {
        if (peer == rank) continue;
        incoming[peer].resize(count(peer, rank));
        sends.push_back({peer, outgoing.data(), 4 * count(rank, peer)});
        receives.push_back({peer, incoming[peer].data(), 4 * count(peer, rank)});
      }
      EXPECT_TRUE(transport.Exchange(sends, receives, stream).ok());
      for (const Message& receive : receives) {
        EXPECT_EQ(incoming[receive.peer], ValuesOf(receive.peer, count(receive.peer, rank)));
      }
    }
  });
}

// Rank 0 lists rank 2 first, whose message cannot come until rank 1's has been taken.
TEST(TransportTest, AnExchangeTakesItsMessagesAsTheyCome) {
  OnEveryRank([](Transport& transport) {
    if (transport.size() < 3 || transport.rank() > 2) return;
    HostStream stream;
    constexpr int64_t kCount = 100'000;
    std::vector<float> mine = ValuesOf(transport.rank(), kCount);
    std::vector<float> theirs(kCount);
    const auto message = [](int peer, std::vector<float>& values) {
      return std::vector<Message>{{peer, values.data(), 4 * kCount}};
    };
    if (transport.rank() == 0) {
      const std::vector<Message> both = {message(2, theirs)[0], message(1, mine)[0]};
      EXPECT_TRUE(transport.Exchange({}, both, stream).ok());
      EXPECT_EQ(theirs, mine);
    } else if (transport.rank() == 1) {
      EXPECT_TRUE(transport.Exchange(message(0, mine), {}, stream).ok());
      EXPECT_TRUE(transport.Exchange(message(2, mine), {}, stream).ok());
    } else {
      EXPECT_TRUE(transport.Exchange({}, message(1, theirs), stream).ok());
      EXPECT_TRUE(transport.Exchange(message(0, theirs), {}, stream).ok());
    }
  });
}

// The MPI transport sends anything over 16 MiB in parts, which is how it passes 2^31 bytes.
TEST(TransportTest, CarriesALongMessage) {
  OnEveryRank([](Transport& transport) {
    if (transport.size() != 2) return;
    HostStream stream;
    constexpr int64_t kCount = 4'500'000;
    std::vector<float> values =
        transport.rank() == 0 ? ValuesOf(0, kCount) : std::vector<float>(kCount);
    const std::vector<Message> message = {{1 - transport.rank(), values.data(), 4 * kCount}};
    EXPECT_TRUE((transport.rank() == 0 ? transport.Exchange(message, {}, stream)
                                       : transport.Exchange({}, message, stream))
                    .ok());
    EXPECT_EQ(values, ValuesOf(0, kCount));
  });
}

TEST(TransportTest, RefusesBadArgumentsWithoutWaitingForPeers) {
  OnEveryRank([](Transport& transport) {
    HostStream stream;
    const int rank = transport.rank();
    const Transport::GroupId id = ConnectEveryone(transport);
    const auto connect = [&](const Group& group, const std::vector<int>& peers) {
      return transport.Connect({&group, 1}, peers).status();
    };
    const auto send = [&](const std::vector<Message>& sends) {
      return transport.Exchange(sends, {}, stream);
    };
    const std::vector<int64_t> too_many(transport.size() + 1);
    const int next = (rank + 1) % transport.size();
    for (const absl::Status& status : {
             connect({}, {}),
             connect({rank, rank}, {}),
             connect({rank, transport.size()}, {}),
             connect({rank}, {rank}),
             transport.AllReduce(1000, nullptr, nullptr, 0, DType::kF32, stream),
             transport.AllReduce(id, nullptr, nullptr, -1, DType::kF32, stream),
             transport.ReduceScatter(id, nullptr, nullptr, too_many, DType::kF32, stream),
             transport.AllGather(id, nullptr, nullptr, too_many, DType::kF32, stream),
             send({{rank}}),
             send({{next, nullptr, -1}}),
             send({{next}, {next}}),
         }) {
      EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument) << status;
    }
  });
}

TEST(TransportTest, GathersStringsOfAnyLengthAndContent) {
  OnEveryRank([](Transport& transport) {
    std::vector<std::string> strings;
    for (int rank = 0; rank < transport.size(); ++rank) {
      strings.emplace_back(rank == 1 ? 0 : 3 + 20'000 * rank, static_cast<char>(100 * rank));
    }
    const std::string& mine = strings[transport.rank()];
    EXPECT_EQ(AllGatherStrings(transport, mine).value(), strings);
    EXPECT_EQ(GatherStrings(transport, mine).value(),
              transport.rank() == 0 ? strings : std::vector<std::string>());
    EXPECT_EQ(AllGatherStrings(transport, "").value(), std::vector<std::string>(transport.size()));
  });
}

TEST(TransportTest, AgreesOnTheLowestRankThatFailed) {
  OnEveryRank([](Transport& transport) {
    EXPECT_EQ(AgreeOn(transport, absl::OkStatus()), absl::OkStatus());
    const int lowest = transport.size() / 2;
    absl::Status mine;
    if (transport.rank() == lowest) mine = absl::NotFoundError("no such file");
    if (transport.rank() > lowest) mine = absl::InternalError("later");
    EXPECT_EQ(AgreeOn(transport, mine), absl::NotFoundError("no such file"));
  });
}

}  // namespace
}  // namespace troupe
