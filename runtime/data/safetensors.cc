#include "runtime/data/safetensors.h"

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

constexpr size_t kLengthSize = 8;
constexpr uint64_t kLongestHeader = 100'000'000;  // The format's own limit.
constexpr std::string_view kMetadataKey = "__metadata__";

std::string Where(std::string_view path, std::string_view name) {
  return absl::StrCat(path, ": tensor '", name, "'");
}

absl::StatusOr<ElementType> ParseType(std::string_view name) {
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
  return Refusal("has the unsupported dtype '", name, "'; save it as F32 or BF16");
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

absl::StatusOr<StoredArray> ParseTensor(const Json& description, std::string_view data) {
  const auto dtype = description.find("dtype");
  const std::optional<Shape> shape = FindSizes(description, "shape");
  const std::optional<Shape> offsets = FindSizes(description, "data_offsets");
  if (dtype == description.end() || !dtype->is_string() || !shape.has_value() ||
      !offsets.has_value() || offsets->size() != 2 || offsets->front() > offsets->back()) {
    return Refusal("lacks a valid dtype, shape or data_offsets");
  }
  if (offsets->back() > std::ssize(data)) {
    return Refusal("ends at byte ", offsets->back(), " of the data, but the file is truncated to ",
                   data.size());
  }
  TROUPE_ASSIGN_OR_RETURN(const ElementType type, ParseType(dtype->get_ref<const std::string&>()));
  StoredArray array = {.encoding = {.type = type},
                       .shape = *shape,
                       .bytes = data.substr(offsets->front(), offsets->back() - offsets->front())};
  TROUPE_RETURN_IF_ERROR(array.CheckSize());
  return array;
}

// The format has the tensors fill the data exactly.
absl::Status CheckCoverage(const StoredArrays& tensors, std::string_view data) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> extents;
  for (const auto& [name, array] : tensors) {
    extents.emplace_back(array.bytes.data() - data.data(), std::ssize(array.bytes), name);
  }
  std::ranges::sort(extents);
  int64_t end = 0;
  for (const auto& [start, size, name] : extents) {
    if (start != end) {
      return Refusal("tensor '", name, "' ", start < end ? "overlaps another" : "follows a gap");
    }
    end += size;
  }
  if (end != std::ssize(data)) {
    return Refusal("has ", std::ssize(data) - end, " stray bytes after its last tensor");
  }
  return absl::OkStatus();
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

absl::StatusOr<StoredArrays> ParseSafetensors(std::string_view file) {
  if (file.starts_with("PK\x03\x04")) {
    return Refusal("is a zip archive, as torch.save and numpy.savez write; load it, and save the ",
                   "tensors with safetensors.torch.save_file or safetensors.numpy.save_file");
  }
  if (file.starts_with("version https://git-lfs")) {
    return Refusal("is only a Git LFS pointer; fetch the weights with git lfs pull");
  }
  const uint64_t length = LittleEndian(file.substr(0, kLengthSize));
  if (file.size() <= kLengthSize || length > kLongestHeader) {
    return Refusal("is not a safetensors file");
  }
  file.remove_prefix(kLengthSize);
  if (length > file.size()) return Refusal("is truncated inside its safetensors header");
  const Json header = Json::parse(file.substr(0, length), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return Refusal("has a safetensors header that is not a JSON object");
  const std::string_view data = file.substr(length);
  StoredArrays tensors;
  for (const auto& [name, description] : header.items()) {
    if (name == kMetadataKey) continue;
    absl::StatusOr<StoredArray> array = ParseTensor(description, data);
    if (!array.ok()) return Annotate(array.status(), absl::StrCat("tensor '", name, "'"));
    tensors.emplace(name, *std::move(array));
  }
  TROUPE_RETURN_IF_ERROR(CheckCoverage(tensors, data));
  return tensors;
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

absl::StatusOr<StoredArrays> SafetensorsReader::MapFile(const std::filesystem::path& path) {
  absl::StatusOr<FileBytes> bytes = FileBytes::Map(path);
  if (!bytes.ok()) return Annotate(bytes.status(), path.native());
  absl::StatusOr<StoredArrays> tensors = ParseSafetensors(bytes->view());
  if (!tensors.ok()) return Annotate(tensors.status(), path.native());
  files_.push_back(*std::move(bytes));
  return tensors;
}

absl::StatusOr<std::unique_ptr<SafetensorsReader>> SafetensorsReader::Open(
    const std::filesystem::path& path) {
  std::unique_ptr<SafetensorsReader> reader(new SafetensorsReader(path));
  TROUPE_ASSIGN_OR_RETURN(reader->tensors_, reader->MapFile(path));
  return reader;
}

absl::StatusOr<std::unique_ptr<SafetensorsReader>> SafetensorsReader::OpenModel(
    std::filesystem::path path) {
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
    TROUPE_ASSIGN_OR_RETURN(path, FindModel(path));
  }
  const absl::StatusOr<FileBytes> bytes = FileBytes::Map(path);
  if (!bytes.ok() || !IsIndex(bytes->view())) return Open(path);
  const absl::StatusOr<SafetensorsIndex> index = ParseSafetensorsIndex(bytes->view());
  if (!index.ok()) return Annotate(index.status(), path.native());
  std::unique_ptr<SafetensorsReader> reader(new SafetensorsReader(path));
  for (const auto& [shard, names] : *index) {
    // A link is not followed to find the folder: a download cache links each file to a blob.
    absl::StatusOr<StoredArrays> tensors = reader->MapFile(path.parent_path() / shard);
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
  return found == tensors_.end() ? nullptr : &found->second.shape;
}

absl::Status SafetensorsReader::Read(std::string_view name, const Region& region, DType dtype,
                                     void* out) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return Refusal(path_, ": has no tensor '", name, "'");
  const StoredArray& array = found->second;
  absl::Status status = CheckRegion(array.shape, region);
  if (!status.ok()) return Annotate(status, Where(path_, name));
  auto* next = static_cast<std::byte*>(out);
  ForEachRun(array.shape, region, [&](int64_t first, int64_t count) {
    if (status.ok()) status = array.Read(first, count, dtype, next);
    next += count * SizeOf(dtype);
  });
  return Annotate(status, Where(path_, name));
}

absl::StatusOr<std::unique_ptr<SafetensorsWriter>> SafetensorsWriter::Create(
    const std::filesystem::path& path, std::vector<TensorEntry> entries) {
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
