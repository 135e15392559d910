// What a client gives a step of a plan.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "base/shape.h"
#include "base/status.h"

namespace troupe {

namespace proto {
class Actor;
}  // namespace proto

class OptimizerSettings;

// All that may differ between two steps of one plan, apart from the batch. Nothing is compiled or
// bound again when it changes.
struct StepSettings {
  // From 0. Random numbers, the learning rate's schedule and the bias correction depend on it.
  int64_t step = 0;
  // A plan that trains needs them. They must not change while its steps run.
  const OptimizerSettings* optimizer = nullptr;

  // For steps that are slices of one large batch, and draw the random numbers that it would.
  struct Slices {
    int64_t step = 0;       // The number that the whole batch draws with.
    int64_t first_row = 0;  // Of slice 0.
    int64_t rows = 0;       // Of each.
  };
  std::optional<Slices> slices;
};

// Supplies the batch: writes `region` of an input's tensor for step number `step` to `out`, which
// is in host memory. It is called on the loader's thread, and may change region.start[0].
using Feed = std::function<absl::Status(int input, int64_t step, Region& region, void* out)>;

// Called on an actor's thread before each of its firings.
using FiringHook = std::function<void(int rank, const proto::Actor& actor)>;

}  // namespace troupe
