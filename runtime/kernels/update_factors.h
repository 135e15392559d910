#pragma once

#include <cmath>

#include "job/kinds/training.h"
#include "runtime/device/random.h"

namespace troupe {

// What `update_factors` computes on either device.
TROUPE_HOST_DEVICE inline ops::UpdateFactors FactorsOf(double clip_norm, double squared_norm,
                                                       float faults) {
  const double clip = clip_norm > 0 ? clip_norm / (sqrt(squared_norm) + 1e-6) : 1;
  const bool skips = faults != 0 || !std::isfinite(squared_norm);
  return {static_cast<float>(clip < 1 ? clip : 1), skips ? 1.0F : 0.0F};
}

}  // namespace troupe
