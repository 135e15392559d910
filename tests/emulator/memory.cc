#include "tests/emulator/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "base/shape.h"
#include "tests/emulator/violation.h"

namespace troupe::emulator {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kAlignment = 256;  // All that cudaMalloc promises.

}  // namespace

Memory::Memory() {
  for (int& key : keys_) key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
}

void Memory::Reach(GpuSet gpus) const {
  if (!is_protected()) return;
  for (int gpu = 0; gpu < kGpus; ++gpu) pkey_set(keys_[gpu], gpus[gpu] ? 0 : PKEY_DISABLE_ACCESS);
}

void* Memory::Allocate(size_t bytes, int owner) {
  const size_t padded = RoundUp(static_cast<int64_t>(bytes), kAlignment);
  const size_t usable = RoundUp(static_cast<int64_t>(padded), kPage);
  void* mapped = mmap(nullptr, usable + kPage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* mapping = static_cast<std::byte*>(mapped);
  std::byte* data = mapping + usable - padded;
  // New memory is not zero. Its start is enough to show code that counts on that.
  std::memset(data, 0xFF, std::min(bytes, 4 * kPage));
  mprotect(mapping + usable, kPage, PROT_NONE);
  if (is_protected() && owner != kPinned) {
    pkey_mprotect(mapping, usable, PROT_READ | PROT_WRITE, keys_[owner]);
  }
  ASAN_POISON_MEMORY_REGION(mapping, data - mapping);
  ASAN_POISON_MEMORY_REGION(data + bytes, padded - bytes);
  const std::scoped_lock lock(mutex_);
  allocations_[data] = {bytes, owner, mapping, usable + kPage};
  return data;
}

void Memory::Free(void* data) {
  const std::scoped_lock lock(mutex_);
  const auto entry = allocations_.extract(static_cast<std::byte*>(data));
  if (entry.empty()) Violation("freed memory that is not allocated");
  ASAN_UNPOISON_MEMORY_REGION(entry.mapped().mapping, entry.mapped().mapped_bytes);
  munmap(entry.mapped().mapping, entry.mapped().mapped_bytes);
}

int64_t Memory::UsedBytes(int gpu) const {
  const std::scoped_lock lock(mutex_);
  size_t used = 0;
  for (const auto& [data, allocation] : allocations_) {
    if (allocation.owner == gpu) used += allocation.bytes;
  }
  return static_cast<int64_t>(used);
}

std::optional<int> Memory::OwnerOf(const void* data, size_t bytes) const {
  const auto* first = static_cast<const std::byte*>(data);
  const std::scoped_lock lock(mutex_);
  const auto after = allocations_.upper_bound(first);
  if (after == allocations_.begin()) return std::nullopt;
  const auto& [start, allocation] = *std::prev(after);
  if (first >= allocation.mapping + allocation.mapped_bytes) return std::nullopt;
  if (first + bytes > start + allocation.bytes) {
    Violation("an access of ", bytes, " bytes runs past the end of its allocation");
  }
  return allocation.owner;
}

void Memory::CheckOnGpu(std::string_view what, const void* data, size_t bytes, int gpu,
                        size_t alignment) const {
  if (bytes == 0) return;
  if (OwnerOf(data, bytes) != gpu) Violation(what, " is not in the memory of GPU ", gpu);
  if (reinterpret_cast<uintptr_t>(data) % alignment != 0) {
    Violation(what, " is not aligned to ", alignment, " bytes");
  }
}

void Fill(void* data, int value, size_t bytes) {
  void* pages = data;
  size_t rest = bytes;
  if (value != 0 || bytes < (1U << 20U) || std::align(kPage, kPage, pages, rest) == nullptr) {
    std::memset(data, value, bytes);
    return;
  }
  const size_t whole = rest / kPage * kPage;
  std::memset(data, 0, bytes - rest);
  madvise(pages, whole, MADV_DONTNEED);
  std::memset(static_cast<std::byte*>(pages) + whole, 0, rest - whole);
}

}  // namespace troupe::emulator
