#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/status.h"
#include "comm/control/address.h"

namespace troupe {

// Carries whole messages over any number of TCP or Unix connections. It has no thread: all its
// work happens inside the calls of one thread at a time. Only Post may come from another.
//
// On the wire, a message is its length in four little-endian bytes, and then its bytes. A caller's
// first is kGreeting followed by the token. The answer is empty, or says why the caller is refused.
class Switchboard {
 public:
  using Line = int64_t;
  using Duration = std::chrono::milliseconds;

  static constexpr std::string_view kGreeting = "troupe 1\n";
  static constexpr size_t kLongestToken = 512;

  // A line that goes beyond these is dropped.
  struct Limits {
    size_t message_bytes = size_t{1} << 20U;  // Also of what waits for a peer that does not read.
    Duration greeting = std::chrono::seconds(10);
    std::optional<Duration> idle;  // Without a message, or 64 KiB of one.
    size_t lines = 64;             // Callers that have yet to greet make room first.
    // With this, `lines` callers may be greeting besides as many that were admitted, and a new one
    // is let in by dropping the admitted one that has been quiet for longest.
    bool drops_quietest = false;
  };

  struct Event {
    Line line = 0;
    bool closed = false;
    std::string text;  // The message, or why the line closed.
  };

  static absl::StatusOr<std::unique_ptr<Switchboard>> Create(const Limits& limits);
  virtual ~Switchboard() = default;

  // Admits the callers that hold `token`. A Unix socket admits only its owner, and replaces one
  // that is already at the path. Returns the numeric address, with a free port in place of port 0.
  virtual absl::StatusOr<Address> Listen(const Address& address, std::string token) = 0;
  virtual void StopListening() = 0;

  // Tries all the addresses at once, and keeps the first that admits it.
  virtual absl::StatusOr<Line> Dial(std::span<const Address> addresses, std::string_view token) = 0;

  // Both ignore a line that has closed. A line that its owner drops gives no event.
  virtual void Send(Line line, std::string_view message) = 0;
  virtual void Drop(Line line) = 0;

  // Gives nothing once `limit` has passed, or a posted task has run. A caller that was never
  // admitted gives no event.
  virtual std::optional<Event> Next(Duration limit) = 0;
  // Waits until the system has taken all that was sent.
  virtual void Flush(Duration limit) = 0;
  // Has the thread that calls Next run `task`.
  virtual void Post(std::function<void()> task) = 0;
};

}  // namespace troupe
