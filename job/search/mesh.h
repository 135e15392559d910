#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"

namespace troupe {

// How a run's ranks divide among the kinds of parallelism. A pipeline stage is a run of consecutive
// ranks. Within it the order is replica, data, expert, context and tensor, so that the ranks which
// talk most are neighbours.
struct Mesh {
  int64_t data = 1;
  int64_t tensor = 1;
  int64_t pipeline = 1;
  int64_t context = 1;  // Splits the sequence.
  int64_t expert = 1;   // Splits the batch, as `data` does, and the experts of a mixture.
  int64_t replica = 1;  // Splits the batch too, but ZeRO shards nothing along it.

  // The ranks that the rows of a batch are split among.
  int64_t batch_parts() const { return replica * data * expert; }
};

// Reads "data=2,tensor=-1". A kind that is left out is 1, and one size may be -1.
absl::StatusOr<Mesh> ParseMesh(std::string_view text, int ranks);
std::string ToString(const Mesh& mesh);

}  // namespace troupe
