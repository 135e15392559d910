#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

namespace troupe {

// What to do when no one reads the output any longer, as after `| head -1`.
enum class OnBrokenPipe : uint8_t { kStop, kGoOn };

// Turns the signals that ask a process to end into a flag: SIGUSR1, SIGTERM, SIGXCPU, Ctrl-C, and
// SIGHUP unless it is ignored. A second Ctrl-C ends the process at once. Make it before any other
// thread starts, MPI's included, because they inherit the blocking of the signals.
class StopSignals {
 public:
  explicit StopSignals(OnBrokenPipe on_broken_pipe);
  ~StopSignals();

  const std::atomic<bool>& stop() const { return stop_; }

 private:
  void Listen();

  std::atomic<bool> stop_ = false;
  std::atomic<bool> closing_ = false;
  std::thread listener_;
};

}  // namespace troupe
