#pragma once

#include <cstdint>

namespace troupe {

enum class DeviceKind : uint8_t { kCpu, kCuda };

// The scratch memory that a plan sets aside for its compute stream. Kernels and the libraries
// under them tile their work to fit, so that peak memory is known before the run.
constexpr int64_t WorkspaceBytes(DeviceKind kind, int threads) {
  constexpr int64_t kMebibyte = 1 << 20;
  return kind == DeviceKind::kCuda ? 32 * kMebibyte : 2 * kMebibyte * threads;
}

}  // namespace troupe
