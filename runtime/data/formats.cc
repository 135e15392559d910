#include "runtime/data/formats.h"

#include <array>
#include <optional>
#include <utility>

#include "runtime/data/npy.h"

namespace troupe {
namespace {

// An IDX file starts with two zeros, a type code and the number of axes.
std::optional<ElementType> FindIdxType(std::string_view file) {
  using enum ElementType;
  constexpr auto kCodes = std::to_array<std::pair<uint64_t, ElementType>>(
      {{0x08, kU8}, {0x09, kI8}, {0x0B, kI16}, {0x0C, kI32}, {0x0D, kF32}, {0x0E, kF64}});
  if (file.size() < 4) return std::nullopt;
  for (const auto& [code, type] : kCodes) {
    if (BigEndian(file.substr(0, 3)) == code) return type;
  }
  return std::nullopt;
}

absl::StatusOr<StoredArray> ParseIdxHeader(std::string_view file, ElementType type) {
  const size_t header_size = 4 + (4 * BigEndian(file.substr(3, 1)));
  if (file.size() < header_size) return Refusal("is truncated inside its IDX header");
  StoredArray array = {.encoding = {.type = type, .big_endian = true},
                       .bytes = file.substr(header_size)};
  for (size_t offset = 4; offset < header_size; offset += 4) {
    array.shape.push_back(static_cast<int64_t>(BigEndian(file.substr(offset, 4))));
  }
  return array;
}

absl::StatusOr<StoredArray> ParseRowsHeader(std::string_view file) {
  if (file.starts_with(kNpyMagic)) return ParseNpyHeader(file);
  if (const std::optional<ElementType> type = FindIdxType(file)) return ParseIdxHeader(file, *type);
  if (file.starts_with("PK\x03\x04")) {
    return Refusal("is a zip archive, as numpy.savez and torch.save write; unzip an .npz and name ",
                   "the .npy files in it, or save each array with numpy.save");
  }
  if (file.starts_with('\x80')) {
    return Refusal("looks like a Python pickle; load it, and save each array with numpy.save");
  }
  return Refusal("is neither a .npy nor an IDX file; save a table with numpy.save, or set the ",
                 "input's `tokens` to read text or token ids");
}

// An llm.c shard starts with 256 int32s: a magic number, a version and the number of tokens.
struct LlmcKind {
  uint64_t magic;
  uint64_t version;
  ElementType type;
};
constexpr size_t kLlmcHeaderSize = 1024;

std::optional<LlmcKind> FindLlmcKind(std::string_view file) {
  constexpr LlmcKind kGpt2 = {.magic = 20240520, .version = 1, .type = ElementType::kU16};
  constexpr LlmcKind kLlama3 = {.magic = 20240801, .version = 7, .type = ElementType::kU32};
  for (const LlmcKind& kind : {kGpt2, kLlama3}) {
    if (LittleEndian(file.substr(0, 4)) == kind.magic) return kind;
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<StoredArray> ParseRows(std::string_view file) {
  TROUPE_ASSIGN_OR_RETURN(StoredArray array, ParseRowsHeader(file));
  TROUPE_RETURN_IF_ERROR(array.CheckSize());
  if (array.shape.empty()) return Refusal("holds one number with no axes, and so no rows");
  return array;
}

absl::StatusOr<StoredArray> ParseByteTokens(std::string_view file) {
  return StoredArray{
      .encoding = {.type = ElementType::kU8}, .shape = {std::ssize(file)}, .bytes = file};
}

absl::StatusOr<StoredArray> ParseUint16Tokens(std::string_view file) {
  // Another format's header would pass for tokens.
  if (FindLlmcKind(file).has_value()) return Refusal("is an llm.c shard; use format LLMC");
  if (file.starts_with(kNpyMagic)) {
    return Refusal("is a .npy file; write raw ids with array.astype('<u2').tofile(FILE)");
  }
  if (file.size() % 2 != 0) {
    return Refusal("is truncated, or not UINT16: it has an odd number of bytes, ", file.size());
  }
  return StoredArray{
      .encoding = {.type = ElementType::kU16}, .shape = {std::ssize(file) / 2}, .bytes = file};
}

absl::StatusOr<StoredArray> ParseLlmcShard(std::string_view file) {
  const std::optional<LlmcKind> kind = FindLlmcKind(file);
  if (!kind.has_value()) {
    return Refusal("is not an llm.c shard; for 16-bit ids with no header use format UINT16");
  }
  if (file.size() < kLlmcHeaderSize) return Refusal("is truncated inside its llm.c header");
  if (const uint64_t version = LittleEndian(file.substr(4, 4)); version != kind->version) {
    return Refusal("is an llm.c shard of version ", version, "; with magic number ", kind->magic,
                   " only version ", kind->version, " is supported");
  }
  StoredArray array = {.encoding = {.type = kind->type},
                       .shape = {static_cast<int64_t>(LittleEndian(file.substr(8, 4)))},
                       .bytes = file.substr(kLlmcHeaderSize)};
  TROUPE_RETURN_IF_ERROR(array.CheckSize());
  return array;
}

}  // namespace troupe
