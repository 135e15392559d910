#pragma once

#include <cmath>
#include <string_view>

#include "base/status.h"

namespace troupe {

inline absl::Status RequireNonNegative(std::string_view name, double value) {
  if (value >= 0 && std::isfinite(value)) return absl::OkStatus();
  return Refusal(name, " must be 0 or more, not ", value);
}

}  // namespace troupe
