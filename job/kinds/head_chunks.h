#pragma once

#include <algorithm>
#include <cstdint>

#include "base/shape.h"

namespace troupe {

// In how many chunks of rows a head makes logits of so many bytes. Each chunk adds to the whole of
// the weight's gradient, so it needs enough rows to pay for that.
constexpr int64_t HeadChunks(int64_t rows, int64_t bytes) {
  constexpr int64_t kFewestRows = 2048;
  constexpr int64_t kSmallBytes = int64_t{64} << 20;
  return std::max<int64_t>(1, std::min(rows / kFewestRows, DivideRoundingUp(bytes, kSmallBytes)));
}

}  // namespace troupe
