// UTF-8 text, read as one token for each character.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/status.h"

namespace troupe {

// Numbers a set of characters in code point order.
class Vocabulary {
 public:
  static constexpr int32_t kAbsent = -1;

  void Add(char32_t character) {
    if (character >= ids_.size()) ids_.resize(character + 1, kAbsent);
    ids_[character] = 0;
  }
  // Call once, after the last Add and before the functions below.
  void Number();

  int32_t id(char32_t character) const {
    return character < ids_.size() ? ids_[character] : kAbsent;
  }
  int64_t size() const { return size_; }
  // The UTF-8 text of each id.
  std::vector<std::string> Characters() const;

 private:
  std::vector<int32_t> ids_;  // By code point.
  int32_t size_ = 0;
};

// A view of a text that is decoded as it is read, so its ids take no memory.
class Text {
 public:
  // Checks the encoding, and adds every character to `vocabulary`, which must outlive the text.
  static absl::StatusOr<Text> Scan(std::string_view file, Vocabulary& vocabulary);

  int64_t size() const { return size_; }
  // Writes the ids of `count` characters, from character number `first`.
  absl::Status Read(int64_t first, int64_t count, DType dtype, std::byte* out) const;

 private:
  static constexpr int64_t kLandmarkSpacing = 256;

  size_t OffsetOf(int64_t position) const;

  std::string_view bytes_;
  const Vocabulary* vocabulary_ = nullptr;
  int64_t size_ = 0;
  // The byte offset of every kLandmarkSpacing-th character. ASCII needs none.
  std::vector<size_t> landmarks_;
};

}  // namespace troupe
