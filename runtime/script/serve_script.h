// Keeps a rank at the service of a training script, such as one that uses Python's troupe.Trainer.
#pragma once

#include "base/status.h"
#include "comm/transport.h"
#include "runtime/drivers/process.h"
#include "runtime/options.pb.h"
#include "runtime/script/line.h"
#include "runtime/script/plan_cache.h"

namespace troupe {

// Every rank calls it. It returns once the script has gone, however that happened, and the last
// step is in a checkpoint. If the process was asked to stop, that is with kCancelled.
absl::Status ServeScript(const Invitation& invitation, const ChooseStrategy& choose,
                         const proto::RunOptions& options, const Process& process, Transport& host);

}  // namespace troupe
