#include "base/utf8.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace troupe {

char32_t TakeCharacter(std::string_view text, size_t& offset) {
  if (offset == text.size()) return kInvalidCharacter;
  const auto lead = static_cast<uint8_t>(text[offset]);
  if (lead < 0x80) {
    ++offset;
    return lead;
  }
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size() - offset) return kInvalidCharacter;
  char32_t character = lead & (0x7FU >> length);
  for (const uint8_t byte : text.substr(offset + 1, length - 1)) {
    if ((byte & 0xC0U) != 0x80) return kInvalidCharacter;
    character = (character << 6U) | (byte & 0x3FU);
  }
  constexpr std::array<char32_t, 5> kLowestOfLength = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = character >= 0xD800 && character <= 0xDFFF;
  if (character < kLowestOfLength[length] || surrogate || character > 0x10FFFF)
    return kInvalidCharacter;
  offset += length;
  return character;
}

std::string EncodeCharacter(char32_t character) {
  if (character < 0x80) return {static_cast<char>(character)};
  std::string bytes;
  // Each continuation byte takes one more bit of the lead byte for the length.
  for (; character >= (0x40U >> bytes.size()); character >>= 6U) {
    bytes.insert(bytes.begin(), static_cast<char>(0x80U | (character & 0x3FU)));
  }
  return static_cast<char>((0xFF80U >> bytes.size()) | character) + bytes;
}

std::string Printable(std::string_view name) {
  std::string printable;
  for (size_t start = 0, end = 0; start < name.size(); start = end) {
    const char32_t character = TakeCharacter(name, end);
    end = std::max(end, start + 1);
    const std::string_view bytes = name.substr(start, end - start);
    const bool is_control = character < 0x20 || (character >= 0x7F && character < 0xA0);
    if (character != kInvalidCharacter && !is_control) {
      printable += bytes;
      continue;
    }
    for (const uint8_t byte : bytes) {
      absl::StrAppend(&printable, "\\x", absl::Hex(byte, absl::kZeroPad2));
    }
  }
  return printable;
}

std::string PrintableLines(std::string_view text) {
  return absl::StrJoin(absl::StrSplit(text, '\n'), "\n",
                       [](std::string* out, std::string_view line) { *out += Printable(line); });
}

}  // namespace troupe
