#include "runtime/data/npy.h"

#include <array>
#include <charconv>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"

namespace troupe {
namespace {

// Reads the few Python literals that a header has, as in
// {'descr': '<f4', 'fortran_order': False, 'shape': (4, 6), }
class LiteralReader {
 public:
  explicit LiteralReader(std::string_view text) : rest_(text) {}

  bool Take(std::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  std::optional<std::string_view> String() {
    for (const std::string_view quote : {"'", "\""}) {
      if (!Take(quote)) continue;
      const std::string_view text = rest_.substr(0, rest_.find(quote));
      rest_.remove_prefix(text.size());
      if (Take(quote)) return text;
    }
    return std::nullopt;
  }

  std::optional<bool> Boolean() {
    if (Take("True")) return true;
    if (Take("False")) return false;
    return std::nullopt;
  }

  std::optional<Shape> Tuple() {
    constexpr size_t kMostAxesInNumPy = 64;
    if (!Take("(")) return std::nullopt;
    Shape sizes;
    while (!Take(")")) {
      int64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc() || sizes.size() == kMostAxesInNumPy) return std::nullopt;
      rest_.remove_prefix(end - rest_.data());
      sizes.push_back(size);
      Take("L");  // Python 2's long integers.
      Take(",");
    }
    return sizes;
  }

 private:
  std::string_view rest_;
};

absl::StatusOr<Encoding> ParseEncoding(std::string_view description) {
  using enum ElementType;
  constexpr auto kCodes = std::to_array<std::pair<std::string_view, ElementType>>({{"b1", kBool},
                                                                                   {"i1", kI8},
                                                                                   {"i2", kI16},
                                                                                   {"i4", kI32},
                                                                                   {"i8", kI64},
                                                                                   {"u1", kU8},
                                                                                   {"u2", kU16},
                                                                                   {"u4", kU32},
                                                                                   {"u8", kU64},
                                                                                   {"f2", kF16},
                                                                                   {"f4", kF32},
                                                                                   {"f8", kF64}});
  std::string_view code = description;
  if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
  for (const auto& [name, type] : kCodes) {
    if (code == name) return Encoding{.type = type, .big_endian = description.starts_with('>')};
  }
  if (code.starts_with('O')) {
    return Refusal("holds pickled Python objects; give the rows one length, and save them with ",
                   "numpy.save(FILE, numpy.stack(rows))");
  }
  return Refusal("has elements of NumPy type '", absl::CHexEscape(description.substr(0, 20)),
                 "'; convert them with astype to booleans, integers or floats of up to 64 bits");
}

absl::StatusOr<StoredArray> ParseDictionary(std::string_view text) {
  const auto damaged = [] { return Refusal("has a damaged .npy header"); };
  LiteralReader reader(text);
  std::optional<std::string_view> description;
  std::optional<bool> column_major;
  std::optional<Shape> shape;
  if (!reader.Take("{")) return damaged();
  while (!reader.Take("}")) {
    const std::optional<std::string_view> key = reader.String();
    if (!reader.Take(":")) return damaged();
    if (key == "descr") {
      if (reader.Take("[")) {
        return Refusal("holds records with named fields; save each field as an array of its own");
      }
      description = reader.String();
    } else if (key == "fortran_order") {
      column_major = reader.Boolean();
    } else if (key == "shape") {
      shape = reader.Tuple();
    } else {
      return damaged();
    }
    reader.Take(",");
  }
  if (!description.has_value() || !column_major.has_value() || !shape.has_value()) return damaged();
  TROUPE_ASSIGN_OR_RETURN(const Encoding encoding, ParseEncoding(*description));
  return StoredArray{.encoding = encoding, .shape = *shape, .column_major = *column_major};
}

}  // namespace

absl::StatusOr<StoredArray> ParseNpyHeader(const InputFile& file) {
  constexpr int64_t kLengthOffset = kNpyMagic.size() + 2;  // After the major and minor version.
  const auto truncated = [] { return Refusal("is truncated inside its .npy header"); };
  if (file.size() < kLengthOffset + 4) return truncated();
  TROUPE_ASSIGN_OR_RETURN(const std::string start, file.Read(0, kLengthOffset + 4));
  const uint64_t version = LittleEndian(start.substr(kNpyMagic.size(), 1));
  if (version < 1 || version > 3) {
    return Refusal("has .npy format version ", version, "; versions 1 to 3 are supported");
  }
  const int64_t length_size = version == 1 ? 2 : 4;
  const auto length = static_cast<int64_t>(LittleEndian(start.substr(kLengthOffset, length_size)));
  const int64_t end = kLengthOffset + length_size + length;
  if (file.size() < end) return truncated();
  TROUPE_ASSIGN_OR_RETURN(const std::string text, file.Read(end - length, length));
  TROUPE_ASSIGN_OR_RETURN(StoredArray array, ParseDictionary(text));
  array.offset = end;
  array.bytes = file.size() - end;
  return array;
}

}  // namespace troupe
