// The shape of one rank's actor graph, with nothing of what the actors compute.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace troupe {

// An actor's use of a register.
struct Port {
  int register_index = 0;
  // The actor holds a slot for this many firings, and only then publishes or releases it. That is
  // how an actor that fires for each micro-batch reads or writes a register of the whole step.
  int64_t firings_per_slot = 1;
};

struct ActorSpec {
  std::string name;
  int stream = 0;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

// Has one producer, and any number of consumers. Its slots are filled in rotation.
struct RegisterSpec {
  std::string name;
  int slots = 1;
};

struct ActorProgram {
  std::vector<ActorSpec> actors;
  std::vector<RegisterSpec> registers;
  // The actor of each firing in one step. Each stream follows its part of this order.
  std::vector<int> order;
};

}  // namespace troupe
