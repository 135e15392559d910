#pragma once

#include <string_view>

#include "runtime/device/kernel.h"

namespace troupe {

// Whether a kernel reads the step or the micro-batch of its Launch. A recording would freeze those.
inline bool DependsOnFiring(const KernelSpec& spec) {
  const std::string_view kind = spec.kind;
  return kind == "accumulate" || kind == "take_micro_batch" || kind == "collect_micro_batches" ||
         kind == "update_factors" || kind == "sample" || spec.attributes.Real("rate") != 0 ||
         spec.attributes.Real("dropout") != 0;
}

}  // namespace troupe
