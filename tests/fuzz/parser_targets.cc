// Each target parses its input, and then uses the result as a run would.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "job/layout/layout.h"
#include "job/ops/einsum_equation.h"
#include "runtime/data/formats.h"
#include "runtime/data/safetensors.h"
#include "runtime/data/text.h"
#include "tests/fuzz/targets.h"

namespace troupe {
namespace {

using std::string_literals::operator""s;

absl::Status Require(bool holds, std::string_view what) {
  return holds ? absl::OkStatus() : absl::InternalError(what);
}

// Reads it whole and in two parts, which must agree.
template <typename Contents>
absl::Status ReadAll(const InputFile& file, const Contents& contents, int64_t count) {
  for (const DType dtype : {DType::kF32, DType::kI32, DType::kI64, DType::kBool}) {
    std::vector<std::byte> whole(count * SizeOf(dtype));
    std::vector<std::byte> parts = whole;
    const absl::Status status = contents.Read(file, 0, count, dtype, whole.data());
    if (IsFinding(status)) return status;
    if (!status.ok()) continue;
    const int64_t cut = count * 2 / 3;
    const bool read =
        contents.Read(file, 0, cut, dtype, parts.data()).ok() &&
        contents.Read(file, cut, count - cut, dtype, parts.data() + cut * SizeOf(dtype)).ok();
    TROUPE_RETURN_IF_ERROR(Require(read && parts == whole, "the parts differ from the whole"));
  }
  return absl::OkStatus();
}

absl::Status ReadArray(const absl::StatusOr<StoredArray>& array, const InputFile& file) {
  TROUPE_RETURN_IF_ERROR(array.status());
  const int64_t count = ElementCount(array->shape);
  TROUPE_RETURN_IF_ERROR(Require(array->offset >= 0 &&
                                     array->offset + array->bytes <= file.size() &&
                                     count * SizeOf(array->encoding.type) == array->bytes,
                                 "the array is not inside its file"));
  return ReadAll(file, *array, count);
}

absl::Status Rows(std::string_view bytes) {
  const InputFile file = InputFile::Viewing(bytes);
  return ReadArray(ParseRows(file), file);
}

absl::Status Characters(std::string_view bytes) {
  const InputFile file = InputFile::Viewing(bytes);
  Vocabulary vocabulary;
  TROUPE_ASSIGN_OR_RETURN(const Text text, Text::Scan(file, vocabulary));
  const std::vector<std::string> characters = vocabulary.Found();
  vocabulary.Number(characters);
  TROUPE_RETURN_IF_ERROR(ReadAll(file, text, text.size()));
  std::vector<int32_t> ids(text.size());
  TROUPE_RETURN_IF_ERROR(
      text.Read(file, 0, text.size(), DType::kI32, reinterpret_cast<std::byte*>(ids.data())));
  std::string again;
  for (const int32_t id : ids) again += characters.at(id);
  return Require(again == bytes || "\uFEFF" + again == bytes, "the ids spell another text");
}

// Accepts what any format but BYTES does.
absl::Status Tokens(std::string_view bytes) {
  const InputFile file = InputFile::Viewing(bytes);
  absl::Status result = Refusal("is in no format");
  for (const absl::Status& status :
       {Characters(bytes), ReadArray(ParseRawTokens(file, ElementType::kU16), file),
        ReadArray(ParseRawTokens(file, ElementType::kU32), file),
        ReadArray(ParseLlmcShard(file), file)}) {
    if (IsFinding(status)) return status;
    if (status.ok()) result = status;
  }
  return result;
}

absl::Status Safetensors(std::string_view bytes) {
  const InputFile file = InputFile::Viewing(bytes);
  TROUPE_ASSIGN_OR_RETURN(const SafetensorsHeader header, ParseSafetensors(file));
  for (const auto& [name, tensor] : header.tensors) {
    if (tensor.unknown_dtype.empty()) TROUPE_RETURN_IF_ERROR(ReadArray(tensor.array, file));
  }
  return absl::OkStatus();
}

absl::Status Index(std::string_view file) {
  TROUPE_ASSIGN_OR_RETURN(const SafetensorsIndex index, ParseSafetensorsIndex(file));
  for (const auto& [shard, names] : index) {
    const std::string path = (std::filesystem::path("/model") / shard).lexically_normal();
    TROUPE_RETURN_IF_ERROR(Require(path.starts_with("/model/"), "a file is outside the folder"));
  }
  return absl::OkStatus();
}

absl::Status SbpText(std::string_view text) {
  TROUPE_ASSIGN_OR_RETURN(const Sbps sbp, ParseSbp(text));
  const absl::StatusOr<Sbps> again = ParseSbp(ToString(sbp));
  return Require(again.ok() && *again == sbp, "it prints as another");
}

// The equation, and after it each shape as a semicolon and a digit an axis.
absl::Status Einsum(std::string_view input) {
  const std::vector<std::string_view> parts = absl::StrSplit(input, ';');
  if (parts.empty()) return Refusal("is empty");
  std::vector<Shape> shapes;
  for (const std::string_view digits : std::span(parts).subspan(1)) {
    Shape& shape = shapes.emplace_back();
    for (const uint8_t digit : digits.substr(0, kMaxAxes)) shape.push_back(digit % 8);
  }
  TROUPE_ASSIGN_OR_RETURN(const Equation equation, ParseEquation(parts[0], shapes));
  for (size_t operand = 0; operand < shapes.size(); ++operand) {
    const auto fits = [](int64_t size, int64_t label) { return size == label || size == 1; };
    TROUPE_RETURN_IF_ERROR(Require(
        std::ranges::equal(shapes[operand], equation.ShapeOf(equation.operands.at(operand)), fits),
        "an operand's labels do not fit its shape"));
  }
  const auto is_known = [&](char label) {
    return std::ranges::count(equation.output, label) == 1 && equation.sizes.contains(label);
  };
  return Require(std::ranges::all_of(equation.output, is_known), "an output label is not valid");
}

std::string WithLength(const std::string& header, size_t length_size) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), length_size) + header;
}

std::string Npy(char version, const std::string& header, size_t bytes) {
  return "\x93NUMPY"s + version + '\0' + WithLength(header, version == 1 ? 2 : 4) +
         std::string(bytes, '\1');
}

std::string LlmcShard(std::vector<int32_t> words) {
  words.resize(256 + 2);
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int32_t)};
}

}  // namespace

std::vector<FuzzTarget> ParserTargets() {
  const std::string tensors = R"({"__metadata__":{"format":"pt"},)"
                              R"("a":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]},)"
                              R"("b":{"dtype":"F8_E4M3","shape":[],"data_offsets":[8,9]},)"
                              R"("c":{"dtype":"U64","shape":[0,3],"data_offsets":[9,9]}}    )";
  return {
      {"npy",
       Rows,
       {Npy(1, "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }      \n", 24),
        Npy(2, R"({"descr": ">i2", "fortran_order": True, "shape": (2L, 1, 3)}   )", 12),
        Npy(3, "{'shape': (0, 9999999), 'descr': '|b1', 'fortran_order': True}   ", 0)}},
      {"idx",
       Rows,
       {"\0\0\x08\2\0\0\0\2\0\0\0\3abcdef"s, "\0\0\x0E\1\0\0\0\1@\0\0\0\0\0\0\0"s,
        "\0\0\x0B\3\0\0\0\0\0\0\1\0\0\1\0\0"s}},
      {"tokens",
       Tokens,
       {"plain\n", "\uFEFFa\u00F1" + std::string(400, 'x'), "\u0800\U00010000",
        LlmcShard({20240520, 1, 4}), LlmcShard({20240801, 7, 2})}},
      {"safetensors", Safetensors, {WithLength(tensors, 8) + "123456789"}},
      {"index", Index, {R"({"metadata":{"total_size":9},"weight_map":{"a":"1.st","b":"./x/2"}})"}},
      {"sbp", SbpText, {"S(0), B", "[split(-1),partial_sum , broadcast]", "p"}},
      {"einsum", Einsum, {"bij,bjk->bik;234;245", "...ii, i... ;2133;31", "aB,,Bc->...;21;;30"}},
  };
}

}  // namespace troupe
