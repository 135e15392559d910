#include "runtime/data/text.h"

#include <algorithm>
#include <array>
#include <span>
#include <string_view>
#include <tuple>

#include "base/utf8.h"
#include "runtime/data/elements.h"

namespace troupe {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr int64_t kLongestCharacter = 4;

}  // namespace

std::vector<std::string> Vocabulary::Found() const {
  std::vector<std::string> characters;
  for (char32_t character = 0; character < ids_.size(); ++character) {
    if (ids_[character] != kAbsent) characters.push_back(EncodeCharacter(character));
  }
  return characters;
}

void Vocabulary::Number(const std::vector<std::string>& characters) {
  for (int32_t number = 0; number < std::ssize(characters); ++number) {
    size_t offset = 0;
    const char32_t character = TakeCharacter(characters[number], offset);
    if (id(character) != kAbsent) ids_[character] = number;
  }
}

absl::StatusOr<Text> Text::Scan(const InputFile& file, Vocabulary& vocabulary) {
  constexpr size_t kChunkBytes = size_t{1} << 20U;
  Text text;
  text.vocabulary_ = &vocabulary;
  TROUPE_ASSIGN_OR_RETURN(const std::string mark, file.Read(0, kByteOrderMark.size()));
  text.start_ = mark == kByteOrderMark ? std::ssize(mark) : 0;
  for (int64_t start = text.start_; start < file.size();) {
    // The last character that starts in the chunk may end after it.
    TROUPE_ASSIGN_OR_RETURN(const std::string chunk,
                            file.Read(start, kChunkBytes + kLongestCharacter));
    size_t offset = 0;
    for (; offset < std::min(chunk.size(), kChunkBytes); ++text.size_) {
      const int64_t position = start + static_cast<int64_t>(offset);
      if (text.size_ % kLandmarkSpacing == 0) text.landmarks_.push_back(position);
      const char32_t character = TakeCharacter(chunk, offset);
      if (character == kInvalidCharacter) {
        return Refusal("is not valid UTF-8 at byte offset ", position,
                       "; save it as UTF-8, or read it with format BYTES");
      }
      vocabulary.Add(character);
    }
    start += static_cast<int64_t>(offset);
  }
  if (text.start_ + text.size_ == file.size()) text.landmarks_ = std::vector<int64_t>();
  return text;
}

absl::Status Text::Read(const InputFile& file, int64_t first, int64_t count, DType dtype,
                        std::byte* out) const {
  constexpr int64_t kMostAtOnce = 2048;
  std::array<int32_t, kMostAtOnce> ids;
  std::array<char, (kMostAtOnce + kLandmarkSpacing) * kLongestCharacter> buffer;
  const bool is_ascii = landmarks_.empty();
  while (count > 0) {
    const int64_t length = std::min(count, kMostAtOnce);
    const int64_t start = is_ascii ? start_ + first : landmarks_[first / kLandmarkSpacing];
    const int64_t skipped = is_ascii ? 0 : first % kLandmarkSpacing;
    const int64_t bytes =
        is_ascii ? length : std::min((skipped + length) * kLongestCharacter, file.size() - start);
    TROUPE_RETURN_IF_ERROR(file.ReadAt(start, bytes, buffer.data()));
    const std::string_view text(buffer.data(), bytes);
    size_t offset = 0;
    for (int64_t left = skipped; left > 0; --left) TakeCharacter(text, offset);
    for (int32_t& id : std::span(ids).first(length)) {
      id = vocabulary_->id(TakeCharacter(text, offset));
      if (id == Vocabulary::kAbsent) return absl::DataLossError("changed during the run");
    }
    // Every dtype takes any int32, so there is no misfit.
    std::ignore = ConvertElements({.type = ElementType::kI32}, std::as_bytes(std::span(ids)).data(),
                                  1, length, dtype, out);
    first += length;
    count -= length;
    out += length * SizeOf(dtype);
  }
  return absl::OkStatus();
}

}  // namespace troupe
