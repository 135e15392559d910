// UTF-8 text, and how to show text that came from a user.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace troupe {

inline constexpr char32_t kInvalidCharacter = 0xFFFFFFFF;

// Decodes the character at `offset` and steps over it, unless it is invalid or the text has ended.
char32_t TakeCharacter(std::string_view text, size_t& offset);
std::string EncodeCharacter(char32_t character);

// Spells control characters and bytes that are not UTF-8 as \xNN, so that a name from a job or a
// file cannot steer a terminal or break a line.
std::string Printable(std::string_view name);
// The same, but it keeps line ends.
std::string PrintableLines(std::string_view text);

}  // namespace troupe
