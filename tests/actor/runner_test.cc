#include "actor/runner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <latch>
#include <thread>

#include "base/host_stream.h"
#include "tests/actor/allocation_counter.h"
#include "tests/actor/deferred_stream.h"
#include "tests/actor/random_program.h"

namespace troupe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int kProducer = 0;
constexpr int kConsumer = 1;

ActorProgram TwoStreams(int slots) {
  return {.actors = {{.name = "producer", .stream = 0, .outputs = {{0}}},
                     {.name = "consumer", .stream = 1, .inputs = {{0}}}},
          .registers = {{"batch", slots}},
          .order = {kProducer, kConsumer}};
}

absl::Status DoNothing(const Firing& /*firing*/) { return absl::OkStatus(); }

std::unique_ptr<Runner> Start(const ActorProgram& program, const std::vector<Stream*>& streams,
                              const Runner::Callbacks& callbacks) {
  return Runner::Start(program, streams, callbacks).value();
}

// Stays two steps ahead, as a training loop does.
absl::Status RunSteps(Runner& runner, int64_t first, int64_t stop) {
  for (int64_t step = first; step < stop; ++step) {
    runner.Admit(std::min(step + 2, stop));
    TROUPE_RETURN_IF_ERROR(runner.Await(step + 1));
  }
  return absl::OkStatus();
}

bool ComesToDescribe(const Runner& runner, const std::string& text) {
  for (int attempt = 0; attempt < 20'000; ++attempt) {
    if (runner.DescribeWaits().find(text) != std::string::npos) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

// The contents are plain memory, so ThreadSanitizer also checks that all uses are ordered.
void ExpectRandomProgramsToRunRight(const std::vector<Stream*>& streams) {
  constexpr int64_t kSteps = 10;
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ActorProgram program = RandomProgram(static_cast<int>(streams.size()), random);
    RegisterContents contents(program);
    std::atomic<int64_t> right_firings = 0;
    const auto fire = [&](const Firing& firing) {
      const auto work = [&, firing] {
        const int64_t rate = std::ranges::count(program.order, firing.actor);
        if (contents.Fire(firing.actor, firing.step * rate + firing.index)) {
          right_firings.fetch_add(1, std::memory_order_relaxed);
        }
      };
      auto* deferred = dynamic_cast<DeferredStream*>(streams[program.actors[firing.actor].stream]);
      deferred != nullptr ? deferred->Queue(work) : work();
      return absl::OkStatus();
    };
    const auto runner = Start(program, streams, {fire});
    ASSERT_EQ(RunSteps(*runner, 0, kSteps), absl::OkStatus());
    EXPECT_EQ(right_firings, kSteps * std::ssize(program.order));
  }
}

TEST(RunnerTest, RunsRandomProgramsOnMoreThreadsThanCores) {
  std::array<HostStream, 8> hosts;
  std::vector<Stream*> streams;
  for (HostStream& host : hosts) streams.push_back(&host);
  ExpectRandomProgramsToRunRight(streams);
}

TEST(RunnerTest, RunsRandomProgramsOnDeviceStreamsBesideTheHost) {
  HostStream host;
  DeferredStream first;
  DeferredStream second;
  ExpectRandomProgramsToRunRight({&host, &first, &second, &first});
}

TEST(RunnerTest, QueuesAheadOfAStalledDeviceAndOrdersItsWorkByEvents) {
  std::latch unstall(1);
  std::vector<int> work;  // Only events keep the two devices from racing for it.
  std::array<DeferredStream, 2> streams;
  streams[kProducer].Queue([&] { unstall.wait(); });
  const auto fire = [&](const Firing& firing) {
    streams[firing.actor].Queue([&, firing] { work.push_back(firing.actor); });
    return absl::OkStatus();
  };
  const auto runner = Start(TwoStreams(1), {&streams[0], &streams[1]}, {fire});
  runner->Admit(2);
  std::thread watcher([&] {
    EXPECT_TRUE(ComesToDescribe(*runner, "stream 1, with 2 steps queued"));
    EXPECT_TRUE(ComesToDescribe(*runner, "its device has yet to finish 2 steps"));
    EXPECT_TRUE(work.empty());
    unstall.count_down();
  });
  EXPECT_EQ(runner->Await(2), absl::OkStatus());
  EXPECT_THAT(work, ElementsAre(kProducer, kConsumer, kProducer, kConsumer));
  watcher.join();
}

TEST(RunnerTest, AStreamWaitsForAnEventOnlyWhereItNeedsTheSlot) {
  ActorProgram program = TwoStreams(1);
  program.actors.push_back({.name = "unrelated", .stream = 1});
  program.order = {kProducer, 2, kConsumer};
  std::latch unrelated_done(1);
  std::array<DeferredStream, 2> streams;
  std::unique_ptr<Runner> runner;
  const auto fire = [&](const Firing& firing) {
    if (firing.actor == kProducer) streams[0].Queue([&] { unrelated_done.wait(); });
    if (firing.actor == 2) {
      EXPECT_TRUE(ComesToDescribe(*runner, "stream 0, with 1 steps queued"));
      streams[1].Queue([&] { unrelated_done.count_down(); });
    }
    return absl::OkStatus();
  };
  runner = Start(program, {&streams[0], &streams[1]}, {fire});
  EXPECT_EQ(RunSteps(*runner, 0, 1), absl::OkStatus());
}

struct BindingStream : HostStream {
  absl::Status Bind() override {
    threads.push_back(std::this_thread::get_id());
    return result;
  }
  absl::Status result;
  std::vector<std::thread::id> threads;
};

TEST(RunnerTest, StreamsThatAreOneShareABoundThreadAndUnusedOnesHaveNone) {
  BindingStream shared;
  BindingStream unused;
  std::vector<int> actors;
  const auto fire = [&](const Firing& firing) {
    EXPECT_THAT(shared.threads, ElementsAre(std::this_thread::get_id()));
    actors.push_back(firing.actor);
    return absl::OkStatus();
  };
  const auto runner = Start(TwoStreams(2), {&shared, &shared, &unused, nullptr}, {fire});
  ASSERT_EQ(RunSteps(*runner, 0, 2), absl::OkStatus());
  EXPECT_THAT(actors, ElementsAre(kProducer, kConsumer, kProducer, kConsumer));
  EXPECT_TRUE(unused.threads.empty());
}

TEST(RunnerTest, AGuestStreamIsServedByItsHostsThreadInTheMergedOrder) {
  BindingStream host;
  BindingStream guest;
  std::vector<int> actors;
  const auto fire = [&](const Firing& firing) {
    EXPECT_THAT(host.threads, ElementsAre(std::this_thread::get_id()));
    actors.push_back(firing.actor);
    return absl::OkStatus();
  };
  const ActorProgram program = TwoStreams(2);
  const auto runner = Runner::Start(program, {&host, &guest}, {fire}, {{1, 0}}).value();
  ASSERT_EQ(RunSteps(*runner, 0, 2), absl::OkStatus());
  EXPECT_THAT(actors, ElementsAre(kProducer, kConsumer, kProducer, kConsumer));
}

TEST(RunnerTest, StartsNoStepThatIsNotAdmitted) {
  std::array<HostStream, 2> streams;
  std::atomic<int> firings = 0;
  const auto fire = [&](const Firing& /*firing*/) {
    ++firings;
    return absl::OkStatus();
  };
  const auto runner = Start(TwoStreams(4), {&streams[0], &streams[1]}, {fire});
  runner->Admit(1);
  runner->Admit(0);
  ASSERT_EQ(runner->Await(1), absl::OkStatus());
  EXPECT_EQ(runner->DescribeWaits(),
            "stream 0, with 1 steps queued: waits for the next step to be admitted\n"
            "stream 1, with 1 steps queued: waits for the next step to be admitted");
  EXPECT_EQ(runner->Await(2).code(), absl::StatusCode::kFailedPrecondition);
  EXPECT_EQ(firings, 2);
}

TEST(RunnerTest, DescribesWhoFiresAndWhoWaitsForWhichRegister) {
  std::array<HostStream, 2> streams;
  std::array<std::latch, 2> go_on = {std::latch(1), std::latch(1)};
  const auto fire = [&](const Firing& firing) {
    go_on[firing.actor].wait();
    return absl::OkStatus();
  };
  const auto runner = Start(TwoStreams(1), {&streams[0], &streams[1]}, {fire});
  runner->Admit(2);
  EXPECT_TRUE(ComesToDescribe(*runner, "actor 'producer' is firing"));
  EXPECT_TRUE(ComesToDescribe(*runner, "'consumer' waits for a ready slot of register 'batch'"));
  go_on[kProducer].count_down();
  EXPECT_TRUE(ComesToDescribe(*runner, "'producer' waits for a free slot of register 'batch'"));
  go_on[kConsumer].count_down();
  EXPECT_EQ(runner->Await(2), absl::OkStatus());
}

TEST(RunnerTest, ReportsTheFirstFailureOnceFromItsThread) {
  std::array<HostStream, 2> streams;
  std::latch producer_blocked(1);
  std::latch aborted(1);
  std::thread::id failing_thread;
  std::vector<absl::Status> reported;
  // The producer stands for a collective that only the abort unblocks.
  const auto fire = [&](const Firing& firing) {
    if (firing.actor == kProducer && firing.step == 1) {
      producer_blocked.count_down();
      aborted.wait();
      return absl::AbortedError("an effect");
    }
    if (firing.actor == kProducer) return absl::OkStatus();
    producer_blocked.wait();
    failing_thread = std::this_thread::get_id();
    return absl::DataLossError("the cause");
  };
  const auto on_failure = [&](const absl::Status& status) {
    EXPECT_EQ(std::this_thread::get_id(), failing_thread);
    reported.push_back(status);
    aborted.count_down();
  };
  auto runner = Start(TwoStreams(2), {&streams[0], &streams[1]}, {fire, on_failure});
  const absl::Status expected = absl::DataLossError("actor 'consumer': the cause");
  EXPECT_EQ(RunSteps(*runner, 0, 5), expected);
  EXPECT_EQ(runner->Await(2), expected);
  runner.reset();
  EXPECT_THAT(reported, ElementsAre(expected));
}

TEST(RunnerTest, ReportsAFaultThatOnlyTheDeviceSees) {
  struct FaultEvent : Event {
    absl::Status Synchronize() override { return absl::InternalError("illegal address"); }
  };
  struct FaultyStream : HostStream {
    absl::StatusOr<std::unique_ptr<Event>> NewEvent() override {
      return std::make_unique<FaultEvent>();
    }
  } stream;
  int reports = 0;
  const auto runner =
      Start(TwoStreams(1), {&stream, &stream}, {DoNothing, [&](const auto&) { ++reports; }});
  EXPECT_EQ(RunSteps(*runner, 0, 1), absl::InternalError("stream 0: illegal address"));
  EXPECT_EQ(reports, 1);
}

TEST(RunnerTest, StopsInTheMiddleOfAStepWithoutAFailure) {
  std::array<HostStream, 2> streams;
  std::atomic<int> reports = 0;
  for (int attempt = 0; attempt < 100; ++attempt) {
    Start(TwoStreams(1), {&streams[0], &streams[1]}, {DoNothing, [&](const auto&) { ++reports; }})
        ->Admit(2);
  }
  EXPECT_EQ(reports, 0);
}

TEST(RunnerTest, RefusesToStartWhatCannotRun) {
  HostStream stream;
  const auto refusal = [](const ActorProgram& program, const std::vector<Stream*>& streams) {
    return Runner::Start(program, streams, {DoNothing}).status().ToString();
  };
  EXPECT_THAT(refusal(TwoStreams(1), {&stream}), HasSubstr("'consumer' runs on stream 1"));
  ActorProgram backwards = TwoStreams(1);
  backwards.order = {kConsumer, kProducer};
  EXPECT_THAT(refusal(backwards, {&stream, &stream}), HasSubstr("'consumer' cannot fire"));
  BindingStream broken;
  broken.result = absl::UnavailableError("no GPU");
  EXPECT_THAT(refusal(TwoStreams(1), {&stream, &broken}), HasSubstr("stream 1: no GPU"));
}

TEST(RunnerTest, AnEmptyProgramCompletesItsSteps) {
  EXPECT_EQ(RunSteps(*Start({}, {}, {DoNothing}), 0, 3), absl::OkStatus());
}

TEST(RunnerTest, NoStepAllocates) {
  std::array<HostStream, 3> streams;
  for (int seed = 0; seed < 10; ++seed) {
    std::mt19937 random(seed);
    const int64_t before_start = AllocationCount();
    const auto runner =
        Start(RandomProgram(3, random), {&streams[0], &streams[1], &streams[2]}, {DoNothing});
    const int64_t after_start = AllocationCount();
    ASSERT_GT(after_start, before_start);
    ASSERT_EQ(RunSteps(*runner, 0, 50), absl::OkStatus());
    EXPECT_EQ(AllocationCount(), after_start);
  }
}

}  // namespace
}  // namespace troupe
