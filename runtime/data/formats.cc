#include "runtime/data/formats.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "runtime/data/npy.h"

namespace troupe {
namespace {

// Holds the longest IDX header, and an llm.c one.
constexpr int64_t kHeaderBytes = 4096;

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

absl::StatusOr<StoredArray> ParseIdxHeader(std::string_view start, ElementType type,
                                           int64_t file_size) {
  const auto header_size = static_cast<int64_t>(4 + (4 * BigEndian(start.substr(3, 1))));
  if (file_size < header_size) return Refusal("is truncated inside its IDX header");
  StoredArray array = {.encoding = {.type = type, .big_endian = true},
                       .offset = header_size,
                       .bytes = file_size - header_size};
  for (int64_t offset = 4; offset < header_size; offset += 4) {
    array.shape.push_back(static_cast<int64_t>(BigEndian(start.substr(offset, 4))));
  }
  return array;
}

absl::StatusOr<StoredArray> ParseRowsHeader(const InputFile& file) {
  TROUPE_ASSIGN_OR_RETURN(const std::string start, file.Read(0, kHeaderBytes));
  if (start.starts_with(kNpyMagic)) return ParseNpyHeader(file);
  if (const std::optional<ElementType> type = FindIdxType(start)) {
    return ParseIdxHeader(start, *type, file.size());
  }
  if (start.starts_with("PK\x03\x04")) {
    return Refusal("is a zip archive, as numpy.savez and torch.save write; unzip an .npz and name ",
                   "the .npy files in it, or save each array with numpy.save");
  }
  if (start.starts_with('\x80')) {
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
constexpr int64_t kLlmcHeaderSize = 1024;

std::optional<LlmcKind> FindLlmcKind(std::string_view file) {
  constexpr LlmcKind kGpt2 = {.magic = 20240520, .version = 1, .type = ElementType::kU16};
  constexpr LlmcKind kLlama3 = {.magic = 20240801, .version = 7, .type = ElementType::kU32};
  for (const LlmcKind& kind : {kGpt2, kLlama3}) {
    if (LittleEndian(file.substr(0, 4)) == kind.magic) return kind;
  }
  return std::nullopt;
}

// Whether `start` holds ids of `width` bytes. Read as narrower ones, those would give a real token
// and then one or more that are nearly always 0. Real text has no such rhythm.
bool LooksLikeIdsOf(std::string_view start, size_t width) {
  constexpr uint64_t kLargestVocabulary = uint64_t{1} << 19U;
  constexpr size_t kFewestDistinctIds = 8;
  constexpr size_t kFewestIds = 32;
  std::set<uint64_t> low_halves;
  for (size_t offset = 0; offset + width <= start.size(); offset += width) {
    const uint64_t id = LittleEndian(start.substr(offset, width));
    if (id >= kLargestVocabulary) return false;
    low_halves.insert(id & 0xFFFFU);
  }
  // A vocabulary of eight 16-bit ids passes the first test too, but has no more distinct ones.
  return start.size() >= kFewestIds * width && low_halves.size() > kFewestDistinctIds;
}

absl::Status CheckRawIds(const InputFile& file, ElementType type) {
  const int64_t width = SizeOf(type);
  TROUPE_ASSIGN_OR_RETURN(const std::string start, file.Read(0, kHeaderBytes));
  // Another format's header would pass for tokens.
  if (FindLlmcKind(start).has_value()) return Refusal("is an llm.c shard; use format LLMC");
  if (start.starts_with(kNpyMagic)) {
    return Refusal("is a .npy file; write raw ids with array.astype('<u", width, "').tofile(FILE)");
  }
  if (file.size() % width != 0) {
    return Refusal("is truncated, or not UINT", 8 * width, ": it has ",
                   width == 2 ? "an odd number of bytes, " : "no multiple of 4 bytes, but ",
                   file.size());
  }
  if (LooksLikeIdsOf(start, 8)) {
    return Refusal("seems to hold 64-bit ids; write them with array.astype('<u4').tofile(FILE), ",
                   "and use format UINT32");
  }
  if (width == 2 && LooksLikeIdsOf(start, 4)) {
    return Refusal("seems to hold 32-bit ids; use format UINT32");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<StoredArray> ParseRows(const InputFile& file) {
  TROUPE_ASSIGN_OR_RETURN(StoredArray array, ParseRowsHeader(file));
  TROUPE_RETURN_IF_ERROR(array.CheckSize());
  if (array.shape.empty()) return Refusal("holds one number with no axes, and so no rows");
  return array;
}

absl::StatusOr<StoredArray> ParseRawTokens(const InputFile& file, ElementType type) {
  if (type != ElementType::kU8) TROUPE_RETURN_IF_ERROR(CheckRawIds(file, type));
  return StoredArray{
      .encoding = {.type = type}, .shape = {file.size() / SizeOf(type)}, .bytes = file.size()};
}

absl::StatusOr<StoredArray> ParseLlmcShard(const InputFile& file) {
  TROUPE_ASSIGN_OR_RETURN(const std::string start, file.Read(0, kLlmcHeaderSize));
  const std::optional<LlmcKind> kind = FindLlmcKind(start);
  if (!kind.has_value()) {
    return Refusal("is not an llm.c shard; for ids with no header use format UINT16 or UINT32");
  }
  if (file.size() < kLlmcHeaderSize) return Refusal("is truncated inside its llm.c header");
  if (const uint64_t version = LittleEndian(start.substr(4, 4)); version != kind->version) {
    return Refusal("is an llm.c shard of version ", version, "; with magic number ", kind->magic,
                   " only version ", kind->version, " is supported");
  }
  StoredArray array = {.encoding = {.type = kind->type},
                       .shape = {static_cast<int64_t>(LittleEndian(start.substr(8, 4)))},
                       .offset = kLlmcHeaderSize,
                       .bytes = file.size() - kLlmcHeaderSize};
  TROUPE_RETURN_IF_ERROR(array.CheckSize());
  return array;
}

}  // namespace troupe
