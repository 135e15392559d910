// Reads an einsum's equation, in NumPy's notation, against its operands' shapes.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/shape.h"
#include "base/status.h"

namespace troupe {

// Has a label for every axis. Those of an ellipsis are digits, which no equation can use.
struct Equation {
  std::vector<std::string> operands;
  std::string output;
  std::map<char, int64_t> sizes;  // An axis of size 1 may broadcast to its label's.

  Shape ShapeOf(std::string_view labels) const;
};

// No shape may have more than kMaxAxes axes. A refusal names the character that is at fault.
absl::StatusOr<Equation> ParseEquation(std::string_view text, std::span<const Shape> shapes);

}  // namespace troupe
