// Quantities as people read them.
#pragma once

#include <cmath>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"

namespace troupe::inspect {

// About three digits, and never an exponent.
inline std::string FormatNumber(double value) {
  const double size = std::abs(value);
  return absl::StrFormat("%.*f", size >= 99.95 ? 0 : size >= 9.995 ? 1 : 2, value);
}

inline std::string FormatTime(double milliseconds) {
  const double size = std::abs(milliseconds);
  if (size >= 999.5) return FormatNumber(milliseconds / 1000) + " s";
  if (size >= 0.9995) return FormatNumber(milliseconds) + " ms";
  return size < 0.0005 ? "0" : absl::StrFormat("%.0f us", milliseconds * 1000);
}

inline std::string FormatShare(double part, double whole) {
  return absl::StrFormat("%.0f%%", whole > 0 ? 100 * part / whole : 0);
}

// As in "1.50 GB/s". Empty for a rate of zero, which stands for an unknown one.
inline std::string FormatRate(double per_second, std::string_view unit) {
  if (per_second <= 0) return "";
  std::string_view prefix;
  for (const std::string_view larger : {"k", "M", "G", "T", "P"}) {
    if (per_second < 999.5) break;
    per_second /= 1000;
    prefix = larger;
  }
  return absl::StrFormat("%s %s%s/s", FormatNumber(per_second), prefix, unit);
}

}  // namespace troupe::inspect
