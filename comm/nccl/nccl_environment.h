// The settings that NCCL takes only from the environment. A value that the user set is kept.
#pragma once

#include "base/status.h"
#include "comm/transport.h"

namespace troupe {

// By default NCCL connects each of its algorithms at first use, which would be inside a step. And
// it lets kernels of two communicators start in any order, which can deadlock if they cannot run
// side by side. This changes both. Call it before the ranks' threads start.
void ConfigureNccl();

// NCCL refuses two ranks on one GPU unless it believes that they are on different hosts. If any
// rank shares its GPU, this makes every process a host of its own, so data crosses sockets. Every
// rank calls it, before its first call to NCCL.
absl::Status LetNcclShareGpus(Transport& host, bool shares_gpu);

}  // namespace troupe
