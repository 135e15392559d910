#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace troupe {

// Every allocation, and every planned buffer inside one, starts at a multiple of this.
inline constexpr int64_t kBufferAlignment = 256;

// Owns memory on the host or on a device.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

}  // namespace troupe
