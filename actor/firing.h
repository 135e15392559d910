#pragma once

#include <cstdint>

namespace troupe {

struct Firing {
  int actor = 0;
  // From 0, counted by the runner.
  int64_t step = 0;
  // Among this actor's firings in the step.
  int64_t index = 0;
};

}  // namespace troupe
