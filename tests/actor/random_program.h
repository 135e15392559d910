#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "actor/program.h"

namespace troupe {

// A valid program with fan-in, fan-out, unread registers and actors of several rates. Its registers
// have barely enough slots for its order.
ActorProgram RandomProgram(int streams, std::mt19937& random);

// Stands in for the registers' memory, and knows nothing of the protocol: a firing writes the
// serial number of each piece that it produces, and expects the right one in each slot that it
// reads.
class RegisterContents {
 public:
  explicit RegisterContents(const ActorProgram& program);

  // Does an actor's work, given how often it has fired before. False if it reads a piece that is
  // incomplete, stale or overwritten.
  bool Fire(int actor, int64_t earlier_firings);

 private:
  const ActorProgram& program_;
  std::vector<std::vector<int64_t>> slots_;
};

}  // namespace troupe
