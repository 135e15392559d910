#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string_view>

namespace troupe::emulator {

inline constexpr int kGpus = 4;
using GpuSet = std::bitset<kGpus>;

// The GPUs' memory, and the host's pinned memory. Each allocation ends at a page that nobody may
// touch. Where the processor has protection keys, each GPU's memory has one, so that the host's
// threads and other GPUs' kernels fault on it.
class Memory {
 public:
  static constexpr int kPinned = -1;

  Memory();

  bool is_protected() const { return keys_.back() >= 0; }
  // Lets the calling thread touch the memory of these GPUs, and of no other.
  void Reach(GpuSet gpus) const;

  // `owner` is a GPU or kPinned. Null if the host has no such room.
  void* Allocate(size_t bytes, int owner);
  void Free(void* data);
  int64_t UsedBytes(int gpu) const;

  // Unset for pageable memory. The range must not leave its allocation.
  std::optional<int> OwnerOf(const void* data, size_t bytes) const;
  // For an operand of a library: it lies on that GPU, at a multiple of `alignment`.
  void CheckOnGpu(std::string_view what, const void* data, size_t bytes, int gpu,
                  size_t alignment) const;

 private:
  struct Allocation {
    size_t bytes;
    int owner;
    std::byte* mapping;
    size_t mapped_bytes;
  };

  std::array<int, kGpus> keys_ = {};
  mutable std::mutex mutex_;
  std::map<const std::byte*, Allocation> allocations_;
};

// As memset, but large runs of zeros cost no memory until they are written to.
void Fill(void* data, int value, size_t bytes);

}  // namespace troupe::emulator
