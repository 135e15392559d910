#include "runtime/data/numbering.h"

#include <set>
#include <string_view>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/utf8.h"

namespace troupe {
namespace {

constexpr const char* kCharactersKey = "troupe.characters";
constexpr std::string_view kClassesPrefix = "troupe.classes.";
constexpr const char* kClassSeparator = "/";  // No folder has it in its name.

}  // namespace

absl::StatusOr<Numbering> Numbering::From(const Metadata& metadata) {
  Numbering numbering;
  for (const auto& [key, value] : metadata) {
    std::vector<std::string>* names = nullptr;
    if (std::string_view input = key; absl::ConsumePrefix(&input, kClassesPrefix)) {
      names = &numbering.classes[std::string(input)];
      *names = absl::StrSplit(value, kClassSeparator);
    } else if (key == kCharactersKey) {
      names = &numbering.characters;
      for (size_t offset = 0; offset < value.size();) {
        const char32_t character = TakeCharacter(value, offset);
        if (character == kInvalidCharacter) return Refusal("its ", key, " is not UTF-8");
        names->push_back(EncodeCharacter(character));
      }
    }
    if (names != nullptr && std::set(names->begin(), names->end()).size() != names->size()) {
      return Refusal("its ", key, " has an entry twice");
    }
  }
  return numbering;
}

Metadata Numbering::ToMetadata() const {
  Metadata metadata;
  if (!characters.empty()) metadata[kCharactersKey] = absl::StrJoin(characters, "");
  for (const auto& [input, names] : classes) {
    metadata[absl::StrCat(kClassesPrefix, Printable(input))] =
        absl::StrJoin(names, kClassSeparator);
  }
  return metadata;
}

const std::vector<std::string>* Numbering::ClassesOf(const std::string& input) const {
  const auto found = classes.size() == 1 ? classes.begin() : classes.find(Printable(input));
  return found == classes.end() ? nullptr : &found->second;
}

std::vector<std::string> Extended(std::vector<std::string> stored,
                                  const std::vector<std::string>& found) {
  const std::set known(stored.begin(), stored.end());
  for (const std::string& name : found) {
    if (!known.contains(name)) stored.push_back(name);
  }
  return stored;
}

}  // namespace troupe
