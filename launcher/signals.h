#pragma once

#include <atomic>
#include <thread>

namespace troupe {

// Turns SIGUSR1, SIGTERM and Ctrl-C into a flag. A second Ctrl-C ends the process at once. Make it
// before any other thread starts, MPI's included, because they inherit the blocking of the signals.
class StopSignals {
 public:
  StopSignals();
  ~StopSignals();

  const std::atomic<bool>& stop() const { return stop_; }

 private:
  void Listen();

  std::atomic<bool> stop_ = false;
  std::atomic<bool> closing_ = false;
  std::thread listener_;
};

}  // namespace troupe
