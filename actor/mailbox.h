#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <span>
#include <vector>

#include "actor/protocol.h"

namespace troupe {

// Carries messages from any thread to the one that owns it, and is where that thread idles.
class Mailbox {
 public:
  // Nothing allocates while at most `capacity` messages are waiting.
  void Reserve(size_t capacity);

  void Post(const SlotMessage& message);
  // Makes the current or next Take return, with or without messages.
  void Wake();

  // Blocks until something is posted or Wake is called. The result lasts until the next call.
  std::span<const SlotMessage> Take();

 private:
  void SpinIfItHasPaid();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<SlotMessage> posted_;
  // Written under the mutex, and atomic so that the owner can spin on it.
  std::atomic<bool> signalled_ = false;

  // Only the owner uses these.
  std::vector<SlotMessage> taken_;
  int spins_to_skip_ = 0;
  int penalty_ = 0;
};

}  // namespace troupe
