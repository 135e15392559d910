#include "runtime/data/safetensors.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <ranges>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "nlohmann/json.hpp"

namespace troupe {
namespace {

using Json = nlohmann::json;

constexpr int64_t kLengthSize = 8;
constexpr int64_t kStartBytes = 4096;             // Enough to tell what kind of file it is.
constexpr uint64_t kLongestHeader = 100'000'000;  // The format's own limit.
constexpr std::string_view kMetadataKey = "__metadata__";

std::string Where(std::string_view path, std::string_view name) {
  return absl::StrCat(path, ": tensor '", name, "'");
}

std::optional<ElementType> FindType(std::string_view name) {
  using enum ElementType;
  constexpr auto kNames =
      std::to_array<std::pair<std::string_view, ElementType>>({{"BOOL", kBool},
                                                               {"I8", kI8},
                                                               {"I16", kI16},
                                                               {"I32", kI32},
                                                               {"I64", kI64},
                                                               {"U8", kU8},
                                                               {"U16", kU16},
                                                               {"U32", kU32},
                                                               {"U64", kU64},
                                                               {"F8_E4M3", kF8E4M3},
                                                               {"F8_E5M2", kF8E5M2},
                                                               {"F16", kF16},
                                                               {"BF16", kBF16},
                                                               {"F32", kF32},
                                                               {"F64", kF64}});
  for (const auto& [known, type] : kNames) {
    if (known == name) return type;
  }
  return std::nullopt;
}

// The list of sizes under `key`, if there is one.
std::optional<Shape> FindSizes(const Json& object, std::string_view key) {
  const auto list = object.find(key);
  if (list == object.end() || !list->is_array()) return std::nullopt;
  Shape sizes;
  for (const Json& size : *list) {
    if (!size.is_number_unsigned() || !std::in_range<int64_t>(size.get<uint64_t>())) {
      return std::nullopt;
    }
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

absl::StatusOr<SafetensorsHeader::Tensor> ParseTensor(const Json& description, int64_t data_start,
                                                      int64_t data_size) {
  const auto dtype = description.find("dtype");
  const std::optional<Shape> shape = FindSizes(description, "shape");
  const std::optional<Shape> offsets = FindSizes(description, "data_offsets");
  if (dtype == description.end() || !dtype->is_string() || !shape.has_value() ||
      !offsets.has_value() || offsets->size() != 2 || offsets->front() > offsets->back()) {
    return Refusal("lacks a valid dtype, shape or data_offsets");
  }
  if (offsets->back() > data_size) {
    return Refusal("ends at byte ", offsets->back(), " of the data, but the file is truncated to ",
                   data_size);
  }
  SafetensorsHeader::Tensor tensor = {{.shape = *shape,
                                       .offset = data_start + offsets->front(),
                                       .bytes = offsets->back() - offsets->front()}};
  const auto& name = dtype->get_ref<const std::string&>();
  if (const std::optional<ElementType> type = FindType(name)) {
    tensor.array.encoding.type = *type;
    TROUPE_RETURN_IF_ERROR(tensor.array.CheckSize());
  } else {
    tensor.unknown_dtype = absl::StrCat("'", name, "'");
    TROUPE_RETURN_IF_ERROR(CheckedElementCount(*shape).status());
  }
  return tensor;
}

// The format has the tensors fill the data exactly.
absl::Status CheckCoverage(const SafetensorsHeader& header, int64_t data_start, int64_t file_size) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> extents;
  extents.reserve(header.tensors.size());
  for (const auto& [name, tensor] : header.tensors) {
    extents.emplace_back(tensor.array.offset, tensor.array.bytes, name);
  }
  std::ranges::sort(extents);
  int64_t end = data_start;
  for (const auto& [start, size, name] : extents) {
    if (start != end) {
      return Refusal("tensor '", name, "' ", start < end ? "overlaps another" : "follows a gap");
    }
    end += size;
  }
  if (end == file_size) return absl::OkStatus();
  return Refusal("has ", file_size - end, " stray bytes after its last tensor");
}

// A safetensors file may start with a brace too, but the upper bytes of its length are zero.
bool IsIndex(std::string_view file) {
  return LittleEndian(file.substr(0, kLengthSize)) > kLongestHeader &&
         absl::StripLeadingAsciiWhitespace(absl::StripPrefix(file, "\xEF\xBB\xBF"))
             .starts_with('{');
}

absl::StatusOr<std::filesystem::path> FindModel(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (std::filesystem::exists(folder / name, ignored)) return folder / name;
  }
  return Refusal(folder.native(),
                 ": is a folder with neither model.safetensors nor model.safetensors.index.json");
}

absl::Status CheckName(const std::string& name, const Json& header) {
  if (name == kMetadataKey) return Refusal("has a name that safetensors reserves");
  if (header.contains(name)) return Refusal("is named twice");
  // These two differ just where the default way to dump would throw.
  const Json text = name;
  if (text.dump(-1, ' ', false, Json::error_handler_t::replace) !=
      text.dump(-1, ' ', false, Json::error_handler_t::ignore)) {
    return Refusal("has a name that is not UTF-8");
  }
  return absl::OkStatus();
}

// The length and the JSON, padded so that the data is aligned.
std::string EncodeHeader(const Json& header) {
  std::string text = header.dump();
  text.resize(RoundUp(std::ssize(text), kLengthSize), ' ');
  const auto length = std::bit_cast<std::array<char, kLengthSize>>(uint64_t{text.size()});
  return text.insert(0, length.data(), length.size());
}

}  // namespace

absl::StatusOr<SafetensorsHeader> ParseSafetensors(const InputFile& file) {
  TROUPE_ASSIGN_OR_RETURN(const std::string start, file.Read(0, kStartBytes));
  if (start.starts_with("PK\x03\x04")) {
    return Refusal("is a zip archive, as torch.save and numpy.savez write; load it, and save the ",
                   "tensors with safetensors.torch.save_file or safetensors.numpy.save_file");
  }
  if (start.starts_with("version https://git-lfs")) {
    return Refusal("is only a Git LFS pointer; fetch the weights with git lfs pull");
  }
  const uint64_t length = LittleEndian(start.substr(0, kLengthSize));
  if (file.size() <= kLengthSize || length > kLongestHeader) {
    return Refusal("is not a safetensors file");
  }
  const int64_t data_start = kLengthSize + static_cast<int64_t>(length);
  if (data_start > file.size()) return Refusal("is truncated inside its safetensors header");
  TROUPE_ASSIGN_OR_RETURN(const std::string text, file.Read(kLengthSize, data_start - kLengthSize));
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) return Refusal("has a safetensors header that is not a JSON object");
  SafetensorsHeader header;
  for (const auto& [name, description] : json.items()) {
    if (name == kMetadataKey) {
      for (const auto& [key, value] : description.items()) {
        if (value.is_string()) header.metadata[key] = value;
      }
      continue;
    }
    auto tensor = ParseTensor(description, data_start, file.size() - data_start);
    if (!tensor.ok()) return Annotate(tensor.status(), absl::StrCat("tensor '", name, "'"));
    header.tensors.emplace(name, *std::move(tensor));
  }
  TROUPE_RETURN_IF_ERROR(CheckCoverage(header, data_start, file.size()));
  return header;
}

absl::StatusOr<SafetensorsIndex> ParseSafetensorsIndex(std::string_view file) {
  if (file.size() > kLongestHeader) return Refusal("is too large for a safetensors index");
  const Json json = Json::parse(file, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) return Refusal("starts as a safetensors index, but is not valid JSON");
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object()) {
    return Refusal("is JSON with no weight_map, so it is not a safetensors index");
  }
  SafetensorsIndex index;
  for (const auto& [name, entry] : map->items()) {
    const std::string shard = entry.is_string() ? entry.get<std::string>() : "";
    const std::filesystem::path path = shard;
    if (shard.empty() || shard.find('\0') != std::string::npos || path.is_absolute() ||
        std::ranges::count(path, "..") > 0) {
      return Refusal("tensor '", name, "' must be in a file inside the index's folder");
    }
    index[shard].push_back(name);
  }
  return index;
}

absl::StatusOr<SafetensorsReader::Tensors> SafetensorsReader::AddFile(
    const std::filesystem::path& path) {
  absl::StatusOr<InputFile> file = InputFile::Open(path);
  absl::StatusOr<SafetensorsHeader> header = file.ok() ? ParseSafetensors(*file) : file.status();
  if (!header.ok()) return Annotate(header.status(), path.native());
  paths_.push_back(path);
  files_.push_back(*std::move(file));
  metadata_.merge(header->metadata);
  Tensors tensors;
  for (auto& [name, tensor] : header->tensors) tensors[name] = {&files_.back(), std::move(tensor)};
  return tensors;
}

absl::StatusOr<std::unique_ptr<SafetensorsReader>> SafetensorsReader::Open(
    const std::filesystem::path& path) {
  std::unique_ptr<SafetensorsReader> reader(new SafetensorsReader(path));
  TROUPE_ASSIGN_OR_RETURN(reader->tensors_, reader->AddFile(path));
  return reader;
}

absl::StatusOr<std::unique_ptr<SafetensorsReader>> SafetensorsReader::OpenModel(
    std::filesystem::path path) {
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
    TROUPE_ASSIGN_OR_RETURN(path, FindModel(path));
  }
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  absl::StatusOr<std::string> text = file.ok() ? file->Read(0, kStartBytes) : file.status();
  if (!text.ok()) return Annotate(text.status(), path.native());
  if (!IsIndex(*text)) return Open(path);
  text = file->Read(0, kLongestHeader + 1);
  const absl::StatusOr<SafetensorsIndex> index =
      text.ok() ? ParseSafetensorsIndex(*text) : text.status();
  if (!index.ok()) return Annotate(index.status(), path.native());
  std::unique_ptr<SafetensorsReader> reader(new SafetensorsReader(path));
  reader->paths_.push_back(path);
  for (const auto& [shard, names] : *index) {
    // A link is not followed to find the folder: a download cache links each file to a blob.
    absl::StatusOr<Tensors> tensors = reader->AddFile(path.parent_path() / shard);
    if (!tensors.ok()) return Annotate(tensors.status(), path.native());
    for (const std::string& name : names) {
      if (reader->tensors_.insert(tensors->extract(name)).inserted) continue;
      return Refusal(Where(path.native(), name), " is listed in ", shard, ", which lacks it");
    }
  }
  return reader;
}

std::vector<std::string> SafetensorsReader::names() const {
  const auto keys = std::views::keys(tensors_);
  return {keys.begin(), keys.end()};
}

const Shape* SafetensorsReader::FindShape(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second.tensor.array.shape;
}

absl::Status SafetensorsReader::Read(std::string_view name, const Region& region, DType dtype,
                                     void* out) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return Refusal(path_, ": has no tensor '", name, "'");
  const InputFile& file = *found->second.file;
  const auto& [array, unknown_dtype] = found->second.tensor;
  if (!unknown_dtype.empty()) {
    return Refusal(Where(path_, name), ": has the unsupported dtype ", unknown_dtype,
                   "; save it as F32 or BF16");
  }
  absl::Status status = CheckRegion(array.shape, region);
  if (!status.ok()) return Annotate(status, Where(path_, name));
  auto* next = static_cast<std::byte*>(out);
  ForEachRun(array.shape, region, [&](int64_t first, int64_t count) {
    if (status.ok()) status = array.Read(file, first, count, dtype, next);
    next += count * SizeOf(dtype);
  });
  return Annotate(status, Where(path_, name));
}

absl::StatusOr<uint64_t> SafetensorsReader::Fingerprint() const {
  constexpr int64_t kLeastBudget = 1024;
  uint64_t fingerprint = 0;
  for (const auto& [name, located] : tensors_) {
    const StoredArray& array = located.tensor.array;
    const absl::StatusOr<uint64_t> contents =
        located.file->Fingerprint(array.offset, array.bytes,
                                  std::max(kLeastBudget, kFingerprintBytes / std::ssize(tensors_)));
    if (!contents.ok()) return Annotate(contents.status(), path_);
    const std::string text = absl::StrCat(name, ToString(array.shape), *contents);
    fingerprint = XXH64(text.data(), text.size(), fingerprint);
  }
  return fingerprint;
}

absl::StatusOr<std::unique_ptr<SafetensorsWriter>> SafetensorsWriter::Create(
    const std::filesystem::path& path, std::vector<TensorEntry> entries, const Metadata& metadata) {
  std::unique_ptr<SafetensorsWriter> writer(new SafetensorsWriter(path));
  // With the widest types first, every tensor is aligned although the format allows no gaps.
  std::ranges::stable_sort(entries, std::greater(),
                           [](const TensorEntry& entry) { return SizeOf(entry.dtype); });
  Json header = Json::object();
  int64_t offset = 0;
  for (const TensorEntry& entry : entries) {
    const std::string where = Where(path.native(), entry.name);
    TROUPE_RETURN_IF_ERROR(Annotate(CheckName(entry.name, header), where));
    const int64_t end = offset + (ElementCount(entry.shape) * SizeOf(entry.dtype));
    header[entry.name] = {
        {"dtype", NameOf(entry.dtype)}, {"shape", entry.shape}, {"data_offsets", {offset, end}}};
    writer->slots_.emplace(entry.name, Slot{.entry = entry, .offset = offset});
    offset = end;
  }
  if (!metadata.empty()) {
    // transformers refuses a file whose metadata does not say how its tensors are laid out.
    header[kMetadataKey] = metadata;
    header[kMetadataKey]["format"] = "pt";
  }
  const std::string encoded = EncodeHeader(header);
  writer->data_start_ = std::ssize(encoded);
  TROUPE_ASSIGN_OR_RETURN(writer->file_, AtomicFile::Create(path));
  TROUPE_RETURN_IF_ERROR(writer->file_->Reserve(writer->data_start_ + offset));
  TROUPE_RETURN_IF_ERROR(writer->file_->Append(encoded));
  return writer;
}

absl::Status SafetensorsWriter::Write(std::string_view name, const Region& region,
                                      const void* data) {
  const auto found = slots_.find(name);
  if (found == slots_.end()) {
    return absl::NotFoundError(absl::StrCat(Where(path_, name), " was not declared"));
  }
  Slot& slot = found->second;
  TROUPE_RETURN_IF_ERROR(Annotate(CheckRegion(slot.entry.shape, region), Where(path_, name)));
  const int64_t element_size = SizeOf(slot.entry.dtype);
  const auto* next = static_cast<const char*>(data);
  absl::Status status;
  ForEachRun(slot.entry.shape, region, [&](int64_t first, int64_t count) {
    const std::string_view bytes(next, count * element_size);
    if (status.ok())
      status = file_->WriteAt(data_start_ + slot.offset + (first * element_size), bytes);
    next += bytes.size();
  });
  slot.written += ElementCount(region.shape);
  return status;
}

absl::Status SafetensorsWriter::Commit() {
  for (const auto& [name, slot] : slots_) {
    if (slot.written < ElementCount(slot.entry.shape)) {
      return absl::FailedPreconditionError(
          absl::StrCat(Where(path_, name), " was not written in full"));
    }
  }
  return file_->Commit();
}

}  // namespace troupe
