// The connection between a training script and its ranks.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>

#include "base/status.h"
#include "comm/control/switchboard.h"
#include "comm/transport.h"
#include "runtime/script/script.pb.h"

namespace troupe {

// How rank 0 lets a script in.
struct Invitation {
  std::string token;
  std::string network;    // The script's NetworkIdentity. If it is rank 0's, loopback is enough.
  std::string interface;  // For a script on another host. Unset: all.
};

struct ScriptMessage {
  proto::ScriptRequest request;
  std::string text;
  size_t bytes_start = 0;

  // What follows the JSON.
  std::string_view bytes() const { return std::string_view(text).substr(bytes_start); }
};

// Rank 0 holds the connection, and passes each request on. Every rank makes each call.
class ScriptLine {
 public:
  // Rank 0 says on `out` where it listens.
  static absl::StatusOr<ScriptLine> Open(Transport& host, const Invitation& invitation,
                                         std::ostream* out);

  // Nothing once the script has gone, or `stop` is set on some rank. However long the script takes,
  // the ranks keep meeting, so that the control plane sees no stall.
  absl::StatusOr<std::optional<ScriptMessage>> Next(const std::atomic<bool>* stop);
  void Reply(const proto::ScriptReply& reply, std::string_view bytes);

 private:
  explicit ScriptLine(Transport& host) : host_(&host) {}
  absl::Status Listen(const Invitation& invitation, std::ostream& out);
  std::string Poll(Switchboard::Duration limit);

  Transport* host_;
  std::unique_ptr<Switchboard> board_;  // Rank 0's.
  std::optional<Switchboard::Line> line_;
  std::chrono::steady_clock::time_point opened_ = std::chrono::steady_clock::now();
};

}  // namespace troupe
