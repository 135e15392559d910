// UTF-8 text, read as one token for each character.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/status.h"
#include "runtime/data/input_file.h"

namespace troupe {

// The characters that some texts have, and the id of each.
class Vocabulary {
 public:
  static constexpr int32_t kAbsent = -1;

  void Add(char32_t character) {
    if (character >= ids_.size()) ids_.resize(character + 1, kAbsent);
    ids_[character] = 0;
  }
  // Those that were added, as UTF-8 and in code point order.
  std::vector<std::string> Found() const;
  // Gives each character its place in the list, which holds all that were added.
  void Number(const std::vector<std::string>& characters);

  int32_t id(char32_t character) const {
    return character < ids_.size() ? ids_[character] : kAbsent;
  }

 private:
  std::vector<int32_t> ids_;  // By code point.
};

// Where the characters of a text file are. It is decoded as it is read, so its ids take no memory.
class Text {
 public:
  // Checks the encoding, and adds every character to `vocabulary`, which must outlive the text.
  static absl::StatusOr<Text> Scan(const InputFile& file, Vocabulary& vocabulary);

  int64_t size() const { return size_; }
  // Writes the ids of `count` characters, from character number `first`.
  absl::Status Read(const InputFile& file, int64_t first, int64_t count, DType dtype,
                    std::byte* out) const;

 private:
  static constexpr int64_t kLandmarkSpacing = 256;

  const Vocabulary* vocabulary_ = nullptr;
  int64_t start_ = 0;  // After the byte-order mark, if there is one.
  int64_t size_ = 0;
  // The byte offset of every kLandmarkSpacing-th character. ASCII needs none.
  std::vector<int64_t> landmarks_;
};

}  // namespace troupe
