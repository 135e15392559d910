#include "base/byte_size.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace troupe {
namespace {

constexpr std::string_view kPrefixes = "KMGTPE";

}  // namespace

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  auto size = static_cast<double>(bytes) / 1024;
  size_t prefix = 0;
  for (; size >= 1024; size /= 1024) ++prefix;
  return absl::StrFormat("%.*f %ciB", size < 10 ? 2 : 1, size, kPrefixes[prefix]);
}

absl::StatusOr<int64_t> ParseBytes(std::string_view text) {
  const std::string upper = absl::AsciiStrToUpper(absl::StripAsciiWhitespace(text));
  std::string_view number = upper;
  const bool decimal = absl::ConsumeSuffix(&number, "B") && !number.ends_with('I');
  absl::ConsumeSuffix(&number, "I");
  double unit = 1;
  if (const size_t prefix = number.empty() ? std::string_view::npos : kPrefixes.find(number.back());
      prefix != std::string_view::npos) {
    unit = std::pow(decimal ? 1000 : 1024, prefix + 1);
    number.remove_suffix(1);
  }
  double count = 0;
  if (!absl::SimpleAtod(number, &count) || !(count * unit >= 1 && count * unit < 0x1p63)) {
    return Refusal("cannot read the size \"", text, "\"; write it as 80GiB or 512MB");
  }
  return static_cast<int64_t>(count * unit);
}

}  // namespace troupe
