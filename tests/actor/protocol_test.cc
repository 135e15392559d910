#include "actor/protocol.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <utility>

#include "actor/dry_run.h"
#include "tests/actor/random_program.h"

namespace troupe {
namespace {

using testing::HasSubstr;

// Holds messages back until a test delivers them, in any order.
class Simulation {
 public:
  explicit Simulation(const ActorProgram& program)
      : states_(*ActorState::Initial(program)), contents_(program), fired_(states_.size()) {}

  bool CanFire(int actor) const { return !states_[actor].BlockedPort().has_value(); }
  int64_t fired(int actor) const { return fired_[actor]; }
  size_t messages_in_flight() const { return in_flight_.size(); }

  // False if the actor reads a wrong piece.
  bool Fire(int actor) {
    states_[actor].Fire([&](const SlotMessage& message) { in_flight_.push_back(message); });
    return contents_.Fire(actor, fired_[actor]++);
  }

  void Deliver(size_t index) {
    const SlotMessage message = in_flight_[index];
    in_flight_.erase(in_flight_.begin() + static_cast<int64_t>(index));
    states_[message.to.actor].Receive(message);
  }

  void DeliverAll() {
    while (!in_flight_.empty()) Deliver(0);
  }

 private:
  std::vector<ActorState> states_;
  RegisterContents contents_;
  std::vector<int64_t> fired_;
  std::vector<SlotMessage> in_flight_;
};

// Each queue lists firings that must happen in its order. Picks at random among all that can fire
// and all that can be delivered, until nothing is left to do.
void ExpectAllToFireInAnyInterleaving(const ActorProgram& program,
                                      const std::vector<std::vector<int>>& queues,
                                      std::mt19937& random) {
  Simulation simulation(program);
  std::vector<size_t> done(queues.size());
  while (true) {
    std::vector<size_t> ready;
    for (size_t queue = 0; queue < queues.size(); ++queue) {
      if (done[queue] < queues[queue].size() && simulation.CanFire(queues[queue][done[queue]])) {
        ready.push_back(queue);
      }
    }
    const size_t choices = ready.size() + simulation.messages_in_flight();
    if (choices == 0) break;
    if (const size_t choice = random() % choices; choice < ready.size()) {
      ASSERT_TRUE(simulation.Fire(queues[ready[choice]][done[ready[choice]]++]));
    } else {
      simulation.Deliver(choice - ready.size());
    }
  }
  for (size_t queue = 0; queue < queues.size(); ++queue) {
    EXPECT_EQ(done[queue], queues[queue].size()) << "deadlock";
  }
}

constexpr int kSeeds = 500;
constexpr int kSteps = 7;

TEST(ProtocolTest, StreamsSeeEveryPieceInOrderUnderAnyDelivery) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ActorProgram program = RandomProgram(/*streams=*/3, random);
    ASSERT_EQ(DryRun(program), absl::OkStatus());
    std::vector<std::vector<int>> queues(3);
    for (int step = 0; step < kSteps; ++step) {
      for (const int actor : program.order) queues[program.actors[actor].stream].push_back(actor);
    }
    ExpectAllToFireInAnyInterleaving(program, queues, random);
  }
}

TEST(ProtocolTest, ProtectsSlotsWithNoHelpFromTheOrder) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ActorProgram program = RandomProgram(/*streams=*/1, random);
    std::vector<std::vector<int>> queues(program.actors.size());
    for (const int actor : program.order) queues[actor].insert(queues[actor].end(), kSteps, actor);
    ExpectAllToFireInAnyInterleaving(program, queues, random);
  }
}

ActorProgram SourceAndTwoSinks(int slots, int64_t firings_per_slot = 1) {
  return {.actors = {{.name = "source", .outputs = {{0, firings_per_slot}}},
                     {.name = "left", .inputs = {{0}}},
                     {.name = "right", .inputs = {{0}}}},
          .registers = {{"piece", slots}},
          .order = {0, 1, 2}};
}

TEST(ProtocolTest, AProducerRunsAheadOfItsSlowestConsumerByExactlyItsSlots) {
  const ActorProgram program = SourceAndTwoSinks(/*slots=*/3, /*firings_per_slot=*/2);
  Simulation simulation(program);
  for (int64_t released = 0; released < 5; ++released) {
    for (int attempt = 0; attempt < 10; ++attempt) {
      for (const int actor : {0, 1}) {
        EXPECT_TRUE(!simulation.CanFire(actor) || simulation.Fire(actor));
        simulation.DeliverAll();
      }
    }
    EXPECT_EQ(simulation.fired(0), 2 * (released + 3));
    EXPECT_EQ(simulation.fired(1), released + 3);
    EXPECT_TRUE(simulation.Fire(2));
  }
}

TEST(ProtocolTest, ALaterSlotThatArrivesFirstDoesNotCount) {
  ActorProgram program = SourceAndTwoSinks(/*slots=*/2);
  program.actors.pop_back();
  Simulation simulation(program);
  simulation.Fire(0);
  simulation.Fire(0);
  simulation.Deliver(1);
  EXPECT_FALSE(simulation.CanFire(1));
  simulation.Deliver(0);
  EXPECT_TRUE(simulation.CanFire(1));
}

// A program that the dry run passes is safe in every step, and one that it refuses does get stuck.
TEST(DryRunTest, AgreesWithManyStepsOfADisturbedOrder) {
  int refused = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    std::mt19937 random(seed);
    ActorProgram program = RandomProgram(/*streams=*/1, random);
    const size_t place = random() % program.order.size();
    std::swap(program.order[place], program.order[random() % program.order.size()]);
    RegisterContents contents(program);
    std::vector<int64_t> fired(program.actors.size());
    bool right = true;
    for (int step = 0; step < kSteps; ++step) {
      for (const int actor : program.order) right = contents.Fire(actor, fired[actor]++) && right;
    }
    EXPECT_EQ(DryRun(program).ok(), right) << "seed " << seed;
    refused += right ? 0 : 1;
  }
  EXPECT_GT(refused, kSeeds / 10);
  EXPECT_LT(refused, kSeeds * 9 / 10);
}

TEST(DryRunTest, NamesAFiringThatComesBeforeItsInput) {
  ActorProgram program = SourceAndTwoSinks(1);
  program.order = {2, 0, 1};
  EXPECT_EQ(DryRun(program).message(),
            "actor 'right' cannot fire at place 0 of the order: it waits for a ready slot of "
            "register 'piece'");
}

TEST(DryRunTest, NamesAFiringThatHasNoFreeSlot) {
  ActorProgram program = SourceAndTwoSinks(1);
  program.order = {0, 1, 0, 2, 1, 2};
  EXPECT_EQ(DryRun(program).message(),
            "actor 'source' cannot fire at place 2 of the order: it waits for a free slot of "
            "register 'piece'");
  program.registers[0].slots = 2;
  EXPECT_EQ(DryRun(program), absl::OkStatus());
}

TEST(DryRunTest, RefusesMalformedPrograms) {
  const auto refusal = [](void (*spoil)(ActorProgram&)) {
    ActorProgram program = SourceAndTwoSinks(1);
    spoil(program);
    return std::string(DryRun(program).message());
  };
  EXPECT_THAT(refusal([](auto& program) { program.actors[0].outputs.clear(); }),
              HasSubstr("'piece' has no producer"));
  EXPECT_THAT(refusal([](auto& program) { program.actors[1].outputs = {{0}}; }),
              HasSubstr("'piece' is produced by both 'source' and 'left'"));
  EXPECT_THAT(refusal([](auto& program) { program.actors[1].inputs = {{1}}; }),
              HasSubstr("'left' uses register 1"));
  EXPECT_THAT(refusal([](auto& program) { program.actors[1].inputs = {{0, 0}}; }),
              HasSubstr("'left' holds a slot of register 'piece' for 0 firings"));
  EXPECT_THAT(refusal([](auto& program) { program.registers[0].slots = 0; }),
              HasSubstr("'piece' has 0 slots"));
  EXPECT_THAT(refusal([](auto& program) { program.order.push_back(3); }),
              HasSubstr("names actor 3"));
  EXPECT_THAT(refusal([](auto& program) { program.order.pop_back(); }),
              HasSubstr("'right' reads 0 slots of register 'piece' a step"));
  EXPECT_THAT(refusal([](auto& program) { program.actors[0].outputs = {{0, 2}}; }),
              HasSubstr("'source' fires 1 times a step, but holds each slot of register 'piece'"));
}

// A dry run that was quadratic would run into the test's time limit here.
TEST(DryRunTest, TakesALongChainWithAWideFanOut) {
  constexpr int kActors = 100'000;
  ActorProgram program;
  for (int actor = 0; actor < kActors; ++actor) {
    program.actors.push_back({.outputs = {{actor}}});
    if (actor > 0) program.actors.back().inputs = {{0}, {actor - 1}};
    program.registers.emplace_back();
    program.order.push_back(actor);
  }
  EXPECT_EQ(DryRun(program), absl::OkStatus());
}

}  // namespace
}  // namespace troupe
