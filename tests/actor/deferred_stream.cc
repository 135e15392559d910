#include "tests/actor/deferred_stream.h"

#include <latch>
#include <memory>
#include <utility>
#include <vector>

namespace troupe {
namespace {

struct DeferredEvent final : Event {
  absl::Status Synchronize() override {
    point->wait();
    return absl::OkStatus();
  }

  // The latest record. It has no lock, so ThreadSanitizer sees a record that races with a wait.
  std::shared_ptr<std::latch> point = std::make_shared<std::latch>(0);
};

}  // namespace

DeferredStream::~DeferredStream() {
  Queue(nullptr);
  device_.join();
}

void DeferredStream::Queue(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  queued_.notify_one();
}

absl::StatusOr<std::unique_ptr<Event>> DeferredStream::NewEvent() {
  return std::make_unique<DeferredEvent>();
}

absl::Status DeferredStream::Record(Event& event) {
  const auto point = std::make_shared<std::latch>(1);
  dynamic_cast<DeferredEvent&>(event).point = point;
  Queue([point] { point->count_down(); });
  return absl::OkStatus();
}

absl::Status DeferredStream::Wait(Event& event) {
  const auto* deferred = dynamic_cast<DeferredEvent*>(&event);
  if (deferred == nullptr) return event.Synchronize();
  Queue([point = deferred->point] { point->wait(); });
  return absl::OkStatus();
}

absl::Status DeferredStream::Synchronize() {
  DeferredEvent event;
  TROUPE_RETURN_IF_ERROR(Record(event));
  return event.Synchronize();
}

absl::Status DeferredStream::Copy(void* to, const void* from, int64_t bytes) {
  Queue([=] { HostStream().Copy(to, from, bytes).IgnoreError(); });
  return absl::OkStatus();
}

absl::Status DeferredStream::Sum(void* total, std::span<const void* const> terms, int64_t count,
                                 DType dtype) {
  Queue([=, terms = std::vector(terms.begin(), terms.end())] {
    HostStream().Sum(total, terms, count, dtype).IgnoreError();
  });
  return absl::OkStatus();
}

void DeferredStream::Work() {
  while (true) {
    std::unique_lock lock(mutex_);
    queued_.wait(lock, [&] { return !tasks_.empty(); });
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    if (!task) return;
    task();
  }
}

}  // namespace troupe
