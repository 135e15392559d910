#pragma once

#include <optional>
#include <vector>

#include "job/lower/emitter.h"

namespace troupe {

// Emits this rank's part of the current reshard node. `source` and the result are unset on a rank
// that does not hold that side. The result is written into `destination` where one is given, and
// may otherwise be a view of the source.
std::optional<Shard> LowerReshard(Emitter& emitter, std::optional<Shard> source,
                                  const std::optional<Shard>& destination);

// `step` numbers the collectives of the current node.
void EmitAllReduce(Emitter& emitter, int step, const std::vector<int>& group, const Shard& input,
                   const Shard& output);

}  // namespace troupe
