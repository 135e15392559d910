#include "runtime/data/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <tuple>

#include "absl/strings/strip.h"
#include "runtime/data/elements.h"

namespace troupe {
namespace {

constexpr char32_t kInvalid = 0xFFFFFFFF;

// Decodes the character at `offset` and steps over it, unless it is invalid.
char32_t TakeCharacter(std::string_view text, size_t& offset) {
  if (offset == text.size()) return kInvalid;
  const auto lead = static_cast<uint8_t>(text[offset]);
  if (lead < 0x80) {
    ++offset;
    return lead;
  }
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size() - offset) return kInvalid;
  char32_t character = lead & (0x7FU >> length);
  for (const uint8_t byte : text.substr(offset + 1, length - 1)) {
    if ((byte & 0xC0U) != 0x80) return kInvalid;
    character = (character << 6U) | (byte & 0x3FU);
  }
  constexpr std::array<char32_t, 5> kLowestOfLength = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = character >= 0xD800 && character <= 0xDFFF;
  if (character < kLowestOfLength[length] || surrogate || character > 0x10FFFF) return kInvalid;
  offset += length;
  return character;
}

std::string Encode(char32_t character) {
  if (character < 0x80) return {static_cast<char>(character)};
  std::string bytes;
  // Each continuation byte takes one more bit of the lead byte for the length.
  for (; character >= (0x40U >> bytes.size()); character >>= 6U) {
    bytes.insert(bytes.begin(), static_cast<char>(0x80U | (character & 0x3FU)));
  }
  return static_cast<char>((0xFF80U >> bytes.size()) | character) + bytes;
}

}  // namespace

void Vocabulary::Number() {
  for (int32_t& id : ids_) {
    if (id != kAbsent) id = size_++;
  }
}

std::vector<std::string> Vocabulary::Characters() const {
  std::vector<std::string> characters;
  for (char32_t character = 0; character < ids_.size(); ++character) {
    if (ids_[character] != kAbsent) characters.push_back(Encode(character));
  }
  return characters;
}

absl::StatusOr<Text> Text::Scan(std::string_view file, Vocabulary& vocabulary) {
  Text text;
  text.bytes_ = absl::StripPrefix(file, "\xEF\xBB\xBF");
  text.vocabulary_ = &vocabulary;
  const std::string_view bytes = text.bytes_;
  const bool ascii = std::ranges::all_of(bytes, [](uint8_t byte) { return byte < 0x80; });
  for (size_t offset = 0; offset < bytes.size(); ++text.size_) {
    if (!ascii && text.size_ % kLandmarkSpacing == 0) text.landmarks_.push_back(offset);
    const char32_t character = TakeCharacter(bytes, offset);
    if (character == kInvalid) {
      return Refusal("is not valid UTF-8 at byte offset ", file.size() - bytes.size() + offset,
                     "; save it as UTF-8, or read it with format BYTES");
    }
    vocabulary.Add(character);
  }
  return text;
}

size_t Text::OffsetOf(int64_t position) const {
  if (landmarks_.empty()) return position;
  size_t offset = landmarks_[position / kLandmarkSpacing];
  for (int64_t left = position % kLandmarkSpacing; left > 0; --left) TakeCharacter(bytes_, offset);
  return offset;
}

absl::Status Text::Read(int64_t first, int64_t count, DType dtype, std::byte* out) const {
  std::array<int32_t, 256> ids{};
  size_t offset = OffsetOf(first);
  while (count > 0) {
    const int64_t length = std::min(count, std::ssize(ids));
    for (int32_t& id : std::span(ids).first(length)) {
      id = vocabulary_->id(TakeCharacter(bytes_, offset));
      // A mapped file shows later edits.
      if (id == Vocabulary::kAbsent) return absl::DataLossError("changed during the run");
    }
    // Every dtype takes any int32, so there is no misfit.
    std::ignore = ConvertElements({.type = ElementType::kI32}, std::as_bytes(std::span(ids)).data(),
                                  1, length, dtype, out);
    count -= length;
    out += length * SizeOf(dtype);
  }
  return absl::OkStatus();
}

}  // namespace troupe
