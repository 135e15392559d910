#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/status.h"
#include "comm/control/watched_transport.h"
#include "comm/transport.h"

namespace troupe {

// Carries what must still work when MPI and NCCL are stuck: heartbeats, failures and stall reports.
// Each process has a thread for it, and a TCP connection to rank 0. watch.h holds the decisions.
class ControlPlane {
 public:
  struct Settings {
    // Rank 0's values of these two count for all. A timeout of 0 turns the control plane off.
    double stall_timeout = 0;  // In seconds.
    std::string interface;     // Unset: loopback if that reaches every rank, and otherwise all.

    // Called on the control plane's thread. Collectives cannot be cancelled, so `end` is expected
    // to end the process.
    std::function<void(std::string_view lines)> print;
    std::function<void()> end;
  };

  // Every rank calls it, and all fail together. Only this call uses `host`. The result is null if
  // the control plane is off. A lone rank opens no socket.
  static absl::StatusOr<std::unique_ptr<ControlPlane>> Start(Transport& host, Activity& activity,
                                                             Settings settings);
  // Waits, still under watch, until every rank has come here or the run has been ended.
  virtual ~ControlPlane() = default;

  // Ends the run on all ranks, and returns only if `end` does. Callable from any thread.
  virtual void Fail(const absl::Status& reason) = 0;
};

}  // namespace troupe
