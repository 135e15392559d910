// Where boxes of a logical tensor lie in shards, and copies between them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "job/lower/emitter.h"

namespace troupe {

// The elements from the start of a shard to `part` of it, if that lies in one run.
std::optional<int64_t> StartOfRun(const Shard& shard, const Region& part);
// Whether the regions are runs that follow one another from the shard's start, as a transport wants
// its members' pieces.
bool LieInOrder(const Shard& shard, std::span<const Region> regions);

// The shard's shape as [outer, regions, inner], if the regions are equal cuts of one axis, in
// order.
std::optional<Shape> GridOfEqualPieces(const Shard& shard, std::span<const Region> regions);

// Copies the parts of `from` and `to` that overlap. With `zero`, the rest of `to` is cleared.
void EmitCopyOfOverlaps(Emitter& emitter, std::span<const Shard> from, std::span<const Shard> to,
                        bool zero = false);

}  // namespace troupe
