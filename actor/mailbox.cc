#include "actor/mailbox.h"

#include <algorithm>
#include <chrono>

namespace troupe {
namespace {

// About what it costs to sleep and be woken.
constexpr std::chrono::microseconds kSpinTime(30);
// A thread whose spins are all futile spends half a microsecond a wait on them.
constexpr int kMaxPenalty = 63;

void RelaxProcessor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Mailbox::Reserve(size_t capacity) {
  posted_.reserve(capacity);
  taken_.reserve(capacity);
}

void Mailbox::Post(const SlotMessage& message) {
  {
    const std::scoped_lock lock(mutex_);
    posted_.push_back(message);
    signalled_.store(true, std::memory_order_relaxed);
  }
  changed_.notify_one();
}

void Mailbox::Wake() {
  {
    const std::scoped_lock lock(mutex_);
    signalled_.store(true, std::memory_order_relaxed);
  }
  changed_.notify_one();
}

std::span<const SlotMessage> Mailbox::Take() {
  SpinIfItHasPaid();
  taken_.clear();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return signalled_.load(std::memory_order_relaxed); });
  signalled_.store(false, std::memory_order_relaxed);
  taken_.swap(posted_);
  return taken_;
}

// A spin is futile when waits are long, and harmful when the sender needs this very core. So each
// spin that runs out doubles the number of waits that go straight to sleep.
void Mailbox::SpinIfItHasPaid() {
  if (signalled_.load(std::memory_order_relaxed)) return;
  if (spins_to_skip_ > 0) {
    --spins_to_skip_;
    return;
  }
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!signalled_.load(std::memory_order_relaxed)) {
    if (std::chrono::steady_clock::now() >= deadline) {
      penalty_ = std::min(2 * penalty_ + 1, kMaxPenalty);
      spins_to_skip_ = penalty_;
      return;
    }
    RelaxProcessor();
  }
  penalty_ = 0;
}

}  // namespace troupe
