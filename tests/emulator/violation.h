#pragma once

#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"

namespace troupe::emulator {

// For what NVIDIA's documents forbid or leave undefined. It ends the process, where the real
// library might return an error, so that no caller can swallow it.
template <typename... Parts>
[[noreturn]] void Violation(const Parts&... parts) {
  std::fprintf(stderr, "emulated GPU: %s\n", absl::StrCat(parts...).c_str());
  std::abort();
}

}  // namespace troupe::emulator
