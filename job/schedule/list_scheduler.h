// Orders the work of a pipeline. It knows costs and dependencies, and nothing of graphs.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace troupe {

// What a stage, or a link between two, does for each micro-batch in turn.
struct Work {
  enum class Kind : uint8_t {
    kForward,
    kBackward,
    kWeights,  // Weight gradients, which nothing but the update waits for.
    kTransfer,
    kNothing,  // It has been merged into another.
  };
  // Micro-batch m waits for micro-batch `m - lead` of that work. A lead limits what is in flight.
  struct Need {
    int work = 0;
    int64_t lead = 0;
    bool last_only = false;  // Only the last micro-batch waits.

    auto operator<=>(const Need&) const = default;
  };

  Kind kind = Kind::kForward;
  int stage = 0;
  int sender = 0;  // The stage that a transfer comes from.
  int depth = 0;   // How many passes of a micro-batch come before it.
  double seconds = 0;
  bool once = false;  // It runs only for the last micro-batch.
  std::vector<Need> needs;
};

// One order for all stages, in which each turn comes after those that it needs.
struct WorkOrder {
  struct Turn {
    int work = 0;
    int64_t micro_batch = 0;
  };
  std::vector<Turn> turns;
  double seconds = 0;
};

// A stage that is free starts the most urgent work that is ready, and weight gradients only if
// there is no other. No one measure of urgency suits all pipelines, so this tries a few, and
// returns the shortest order.
//
// With `blocking`, a transfer holds up both its stages until both have come to it, as on a CPU. It
// is then put where they would arrive together.
WorkOrder ListSchedule(std::span<const Work> works, int64_t micro_batches, bool blocking);

}  // namespace troupe
