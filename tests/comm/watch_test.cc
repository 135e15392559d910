// The control plane's state machines, in simulated time.
#include "comm/control/watch.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <functional>
#include <string>

#include "tests/comm/wire.h"

namespace troupe {
namespace {

using Message = proto::ControlMessage;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr int kRanks = 4;
constexpr Seconds kTimeout(8);
constexpr Seconds kBeat(0.5);

class Simulation {
 public:
  struct Process final : WatchContext {
    void SendToMember(int to, const Message& message) override {
      inbox_of(to).emplace_back([this, to, sent = simulation->tamper(message)] {
        simulation->at[to].member.Receive(sent);
      });
    }
    void SendToSupervisor(const Message& message) override {
      inbox_of(0).emplace_back([this, sent = simulation->tamper(message)] {
        simulation->supervisor->Receive(rank, sent);
      });
    }
    void StartDescribing() override {
      if (!waits.empty()) inbox.emplace_back([this] { member.Described(waits); });
    }
    void Print(std::string_view lines) override { simulation->printed += lines; }
    void End() override { ended = true; }

    std::deque<std::function<void()>>& inbox_of(int other) { return simulation->at[other].inbox; }
    bool runs() const { return !stopped && !ended && !member.over(); }

    Simulation* simulation = nullptr;
    Member member{*this};
    std::deque<std::function<void()>> inbox;
    proto::Heartbeat heartbeat;
    std::string waits = "waits for register 7";  // Empty: it never answers.
    bool progresses = true;
    bool stopped = false;
    bool ended = false;
  };

  Simulation() {
    for (int rank = 0; rank < kRanks; ++rank) {
      at[rank].simulation = this;
      at[rank].rank = rank;
      at[rank].hosts = {"alder", "alder", "birch", "birch"};
      at[rank].timeout = kTimeout;
      at[rank].heartbeat.set_working(true);
    }
    supervisor.emplace(at[0]);
  }

  void Pass(Seconds time) {
    for (Deliver(); time > Seconds(); time -= kBeat) {
      for (Process& process : at) {
        if (!process.runs()) continue;
        process.heartbeat.set_progress(process.heartbeat.progress() + (process.progresses ? 1 : 0));
        process.member.Tick(kBeat, process.heartbeat);
      }
      if (at[0].runs()) supervisor->Tick(kBeat);
      Deliver();
    }
  }

  int Ended() const { return static_cast<int>(std::ranges::count(at, true, &Process::ended)); }

  std::array<Process, kRanks> at;
  std::optional<Supervisor> supervisor;
  std::function<Message(const Message&)> tamper = [](const Message& message) { return message; };
  std::string printed;

 private:
  void Deliver() {
    const auto has_mail = [](const Process& it) { return it.runs() && !it.inbox.empty(); };
    for (auto* next = at.begin(); (next = std::ranges::find_if(at, has_mail)) != at.end();) {
      const std::function<void()> letter = std::move(next->inbox.front());
      next->inbox.pop_front();
      letter();
    }
  }
};

class WatchTest : public testing::Test, public Simulation {};

TEST_F(WatchTest, NamesAHostThatFallsSilentAndWhatTheOthersWaitFor) {
  Pass(kTimeout);
  at[2].stopped = true;
  Pass(kBeat);
  at[3].stopped = true;
  at[1].waits = "waits for register 9";
  Pass(kTimeout - kBeat);
  EXPECT_EQ(printed, "");
  Pass(kBeat);
  EXPECT_EQ(printed,
            "troupe: no heartbeat from ranks 2-3 on birch for 8.0 s (--stall_timeout): stopped, or "
            "cut off by the network\n"
            "  rank 0 on alder:\n    waits for register 7\n"
            "  rank 1 on alder:\n    waits for register 9\n");
  EXPECT_EQ(Ended(), 2);

  printed.clear();
  at[2].stopped = at[3].stopped = false;
  Pass(kBeat);
  EXPECT_EQ(Ended(), kRanks);
  EXPECT_EQ(printed, "") << "ranks that wake blame no one";
}

TEST_F(WatchTest, SurvivorsReportForThemselvesWithoutRankZero) {
  at[0].stopped = true;
  at[3].waits = "";
  Pass(kTimeout + Seconds(3));
  EXPECT_EQ(Ended(), kRanks - 1);
  EXPECT_THAT(printed, AllOf(HasSubstr("rank 3 on birch: no heartbeat from rank 0 on alder"),
                             HasSubstr("  rank 2 on birch:\n    waits for register 7\n")));
  at[0].stopped = false;
  Pass(kBeat);
  EXPECT_TRUE(at[0].ended);
  EXPECT_THAT(printed, HasSubstr("rank 1 on alder has given up on rank 0"));
}

TEST_F(WatchTest, AReportDoesNotWaitLongForARankThatCannotDescribeItself) {
  at[1].waits = "";
  supervisor->Lose(3, "the connection closed");
  EXPECT_THAT(printed, HasSubstr("lost rank 3 on birch (the connection closed)"));
  Pass(Seconds(3));
  EXPECT_EQ(Ended(), kRanks);
  EXPECT_THAT(printed,
              HasSubstr("  rank 0 on alder and rank 2 on birch:\n    waits for register 7\n"
                        "  rank 1 on alder:\n    gave no answer\n"));
}

TEST_F(WatchTest, TheFirstFailureEndsAllRanks) {
  at[2].member.Fail("disk full");
  at[1].member.Fail("peer gone");
  Pass(kBeat);
  EXPECT_EQ(Ended(), kRanks);
  EXPECT_THAT(printed,
              AllOf(HasSubstr("rank 2 on birch failed: disk full"), Not(HasSubstr("peer"))));
}

TEST_F(WatchTest, AFailureIsReportedEvenIfRankZeroIsStuck) {
  at[0].stopped = true;
  at[2].member.Fail("disk full");
  Pass(Seconds(5));
  EXPECT_TRUE(at[2].ended);
  EXPECT_THAT(printed, HasSubstr("rank 2 on birch failed: disk full"));
}

TEST_F(WatchTest, EndsRanksThatAllWaitForEachOther) {
  for (Process& process : at) process.heartbeat.set_waiting_seconds(2);
  at[1].heartbeat.set_waiting_seconds(20);
  Pass(10 * kTimeout);
  for (Process& process : at) process.progresses = false;
  Pass(kTimeout + Seconds(19));
  EXPECT_EQ(printed, "") << "a long message gets its time";
  Pass(Seconds(2));
  EXPECT_EQ(Ended(), kRanks);
  EXPECT_THAT(printed, HasSubstr("have waited for each other"));
}

TEST_F(WatchTest, ABusyRankGetsRareNotesAndNoAlarm) {
  for (Process& process : at) {
    process.progresses = false;
    if (process.rank != 2) process.heartbeat.set_waiting_seconds(2);
  }
  Pass(Supervisor::kTimeoutsBeforeNote * kTimeout);
  EXPECT_EQ(printed, "");
  Pass(50 * kTimeout);
  EXPECT_EQ(Ended(), 0);
  EXPECT_THAT(printed, testing::MatchesRegex("(troupe: note: no rank has made progress[^\n]*\n"
                                             "  ranks 0-1 on alder and ranks 2-3 on birch:\n"
                                             "    waits for register 7\n){3}"));
}

TEST_F(WatchTest, RanksWithNoJobGetNoNotesAndLeaveTogether) {
  for (Process& process : at) {
    process.progresses = false;
    process.heartbeat.set_working(false);
    if (process.rank != 1) process.member.Finish();
  }
  Pass(50 * kTimeout);
  EXPECT_TRUE(std::ranges::all_of(at, &Process::runs));
  at[1].member.Finish();
  Pass(kBeat);
  EXPECT_TRUE(std::ranges::none_of(at, &Process::runs));
  EXPECT_EQ(Ended(), 0);
  EXPECT_EQ(printed, "");
}

TEST_F(WatchTest, RankZeroMayExitAbruptlyOnlyAfterARankHasFinished) {
  at[1].member.Finish();
  for (const int rank : {1, 2}) at[rank].member.LoseSupervisor("Connection reset by peer");
  at[0].stopped = true;
  Pass(kBeat);
  EXPECT_TRUE(at[1].member.over() && !at[1].ended && at[2].ended);
  EXPECT_THAT(printed, AllOf(HasSubstr("rank 2 on birch: lost rank 0"), Not(HasSubstr("rank 1"))));
}

// Whatever was said before, a failure must still end the rank that has it, with a reason.
TEST(WatchMutationTest, DamagedMessagesNeverLeaveAFailureUnreported) {
  int harmless = 0;
  int fatal = 0;
  for (int seed = 0; seed < 3000; ++seed) {
    std::mt19937 random(seed);
    Simulation run;
    run.tamper = [&](Message message) {
      if (random() % 16 == 0 &&
          !message.ParseFromString(Mutated(message.SerializeAsString(), random))) {
        message.Clear();
      }
      return message;
    };
    run.at[1].heartbeat.set_waiting_seconds(3);
    run.at[2].member.Finish();
    if (seed % 3 == 0) run.at[3].member.Fail("disk full");
    run.Pass(2 * kBeat);
    ++(run.printed.empty() ? harmless : fatal);

    run.tamper = [](const Message& message) { return message; };
    for (Simulation::Process& process : run.at) process.member.Fail("the end");
    run.Pass(kTimeout);
    ASSERT_TRUE(std::ranges::none_of(run.at, &Simulation::Process::runs)) << "seed " << seed;
    ASSERT_THAT(run.printed, HasSubstr("troupe: ")) << "seed " << seed;
  }
  EXPECT_GT(harmless, 100);
  EXPECT_GT(fatal, 1100);
}

}  // namespace
}  // namespace troupe
