#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "job/lower/emitter.h"

namespace troupe {

using KernelEmitter = absl::FunctionRef<void(const Node&, const Op&, std::span<const Shard> inputs,
                                             std::span<const Shard> outputs)>;

// Lowers a run of nodes that ChunkHeads made, once for each chunk of this rank's rows. The logits
// and their gradient exist only a chunk at a time. `whole` gives the place of any other operand of
// a node.
void LowerInChunks(Emitter& emitter, std::span<const Node> nodes,
                   absl::FunctionRef<Shard(const Node&, ValueId)> whole, KernelEmitter emit);

}  // namespace troupe
