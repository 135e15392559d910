// How plans and checkpoints name an optimiser's state.
#pragma once

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace troupe {

// If a job keeps the weights' average, these two follow the state of each variable's rule. The
// second is a scalar that counts the updates in the average, which is meaningless while that is 0.
inline constexpr std::string_view kAverage = "average";
inline constexpr std::string_view kAveragedSteps = "averaged_steps";

inline std::string StateName(std::string_view variable, std::string_view state) {
  return absl::StrCat(variable, "/", state);
}

}  // namespace troupe
