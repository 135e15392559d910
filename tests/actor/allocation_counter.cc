#include "tests/actor/allocation_counter.h"

#include <atomic>
#include <cstdlib>
#include <new>

namespace troupe {
namespace {

std::atomic<int64_t>& Counter() {
  static std::atomic<int64_t> counter;
  return counter;
}

}  // namespace

int64_t AllocationCount() { return Counter().load(); }

}  // namespace troupe

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  // Relaxed, so that it hides no race from ThreadSanitizer.
  troupe::Counter().fetch_add(1, std::memory_order_relaxed);
  return std::malloc(bytes == 0 ? 1 : bytes);
}

void* operator new(std::size_t bytes) {
  void* memory = operator new(bytes, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
