#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "tests/emulator/settings.h"

namespace troupe::emulator {

// Returns false if it must wait for something, and is then tried again later.
using Work = std::function<bool()>;

// A stream's work that has not finished.
struct Queue {
  struct Item {
    uint64_t ticket;
    Work work;
  };

  int gpu = 0;
  std::deque<Item> items;
};

// One thread plays all the GPUs. It starts work as late as it may, which is when a host thread
// waits, so that the host gets no result that it has not waited for.
class Scheduler {
 public:
  Scheduler() : thread_([this] { Serve(); }) {}

  void Configure(const Settings& settings);
  void Push(const std::shared_ptr<Queue>& queue, Work work);
  // Runs work until `ready`, which is called with the queues locked.
  void Await(const std::function<bool()>& ready);
  // Until all that the GPU has been given so far is done.
  void AwaitGpu(int gpu);

 private:
  [[noreturn]] void Serve();
  // Runs the first item of some queue. False if every queue's is waiting.
  bool RunOne(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable wanted_;
  std::condition_variable finished_;
  std::vector<std::shared_ptr<Queue>> busy_;
  std::vector<const std::function<bool()>*> waiters_;
  uint64_t tickets_ = 0;
  Settings::Order order_ = Settings::Order::kForward;
  std::mt19937_64 random_;
  std::thread thread_;
};

}  // namespace troupe::emulator
