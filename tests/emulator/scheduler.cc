#include "tests/emulator/scheduler.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace troupe::emulator {
namespace {

// A real GPU needs no prompting, and another process may depend on this one's collectives. So work
// that nobody waits for starts after this long.
constexpr std::chrono::milliseconds kLongestDelay(20);
// Work that waits for another process can only be polled.
constexpr std::chrono::microseconds kPollInterval(100);

}  // namespace

void Scheduler::Configure(const Settings& settings) {
  const std::scoped_lock lock(mutex_);
  order_ = settings.streams;
  random_.seed(settings.seed);
}

void Scheduler::Push(const std::shared_ptr<Queue>& queue, Work work) {
  const std::scoped_lock lock(mutex_);
  if (queue->items.empty()) busy_.push_back(queue);
  queue->items.push_back({++tickets_, std::move(work)});
}

void Scheduler::Await(const std::function<bool()>& ready) {
  std::unique_lock lock(mutex_);
  waiters_.push_back(&ready);
  wanted_.notify_one();
  finished_.wait(lock, ready);
  std::erase(waiters_, &ready);
}

void Scheduler::AwaitGpu(int gpu) {
  const uint64_t last = [&] {
    const std::scoped_lock lock(mutex_);
    return tickets_;
  }();
  Await([&] {
    return std::ranges::none_of(busy_, [&](const std::shared_ptr<Queue>& queue) {
      return queue->gpu == gpu && queue->items.front().ticket <= last;
    });
  });
}

void Scheduler::Serve() {
  std::unique_lock lock(mutex_);
  const auto is_awaited = [&] {
    return std::ranges::any_of(waiters_, [](const auto* ready) { return !(*ready)(); });
  };
  const auto is_queued = [&](uint64_t ticket) {
    return std::ranges::any_of(busy_, [&](const std::shared_ptr<Queue>& queue) {
      return queue->items.front().ticket <= ticket;
    });
  };
  for (;;) {
    const uint64_t before_wait = tickets_;
    const uint64_t overdue = wanted_.wait_for(lock, kLongestDelay, is_awaited) ? 0 : before_wait;
    while (is_awaited() || is_queued(overdue)) {
      if (!RunOne(lock)) wanted_.wait_for(lock, kPollInterval);
    }
  }
}

bool Scheduler::RunOne(std::unique_lock<std::mutex>& lock) {
  std::vector<std::shared_ptr<Queue>> queues = busy_;
  std::ranges::sort(queues, {}, [](const auto& queue) { return queue->items.front().ticket; });
  if (order_ == Settings::Order::kReverse) std::ranges::reverse(queues);
  if (order_ == Settings::Order::kShuffled) std::ranges::shuffle(queues, random_);
  for (const std::shared_ptr<Queue>& queue : queues) {
    const Work& work = queue->items.front().work;  // A deque's items stay put while it grows.
    lock.unlock();
    const bool done = work();
    lock.lock();
    if (!done) continue;
    queue->items.pop_front();
    if (queue->items.empty()) std::erase(busy_, queue);
    if (std::ranges::any_of(waiters_, [](const auto* ready) { return (*ready)(); })) {
      finished_.notify_all();
    }
    return true;
  }
  return false;
}

}  // namespace troupe::emulator
