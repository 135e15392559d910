#pragma once

#include <functional>
#include <map>
#include <vector>

#include "job/lower/emitter.h"

namespace troupe {

// Emits a block's nodes, given where some of its values are, and returns where its outputs are.
using BlockLowering =
    std::function<std::vector<Shard>(Emitter&, const std::map<ValueId, Shard>& placed)>;

// Emits the current while_loop node as one instruction. The buffers of its blocks are its frame:
// they belong to the loop for as long as it runs, and every iteration of every step uses the same
// ones.
void LowerLoop(Emitter& emitter, const std::vector<Shard>& inputs,
               const std::vector<Shard>& outputs, const BlockLowering& lower_block);

}  // namespace troupe
