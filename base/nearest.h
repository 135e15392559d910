#pragma once

#include <span>
#include <string>
#include <string_view>

namespace troupe {

// "; did you mean 'x'?" for the known name that is closest to `wrong`, or nothing if none is close.
std::string SuggestNearest(std::string_view wrong, std::span<const std::string> known);

}  // namespace troupe
