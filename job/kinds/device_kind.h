#pragma once

#include <cstdint>

namespace troupe {

enum class DeviceKind : uint8_t { kCpu, kCuda };

// The scratch memory that the kernels of a compute stream share. They tile their work to fit, so
// that peak memory is known before the run. An op that is slow in so little asks the plan for a
// workspace of its own; see OpDefinition::workspace.
constexpr int64_t WorkspaceBytes(DeviceKind kind, int threads) {
  constexpr int64_t kMebibyte = 1 << 20;
  return kind == DeviceKind::kCuda ? 32 * kMebibyte : 2 * kMebibyte * threads;
}

}  // namespace troupe
