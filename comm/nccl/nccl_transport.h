#pragma once

#include <cstdint>
#include <memory>

#include "base/buffer.h"
#include "base/stream.h"
#include "comm/nccl/communicator_set.h"
#include "comm/transport.h"

namespace troupe {

constexpr int64_t NcclScratchBytes(int ranks) { return (ranks + 1) * kBufferAlignment; }

// Moves GPU memory between the ranks of `host`, which outlives the result. Connect uses `host` to
// agree on communicators, and `stream` and `scratch`, which are on this rank's GPU, to try them.
std::unique_ptr<Transport> NewNcclTransport(Transport& host,
                                            std::shared_ptr<CommunicatorSet> communicators,
                                            std::unique_ptr<Stream> stream, Buffer scratch);

}  // namespace troupe
