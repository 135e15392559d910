#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"

namespace troupe {

// How a run's ranks divide among the three kinds of parallelism. Tensor-parallel ranks are
// neighbours, and a pipeline stage is a run of consecutive ranks.
struct Mesh {
  int64_t data = 1;
  int64_t tensor = 1;
  int64_t pipeline = 1;
};

// Reads "data=2,tensor=-1". A kind that is left out is 1, and one size may be -1.
absl::StatusOr<Mesh> ParseMesh(std::string_view text, int ranks);
std::string ToString(const Mesh& mesh);

}  // namespace troupe
