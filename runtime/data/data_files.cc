#include "runtime/data/data_files.h"

#include <algorithm>
#include <string_view>
#include <system_error>

#include "runtime/data/formats.h"

namespace troupe {
namespace {

bool IsCompressed(const FileBytes& bytes, const std::filesystem::path& path, FileFormat format) {
  // In these formats any bytes are tokens, gzip's magic number too, so the name must agree.
  const bool ambiguous = format == FileFormat::kBytes || format == FileFormat::kUint16;
  return bytes.IsGzip() && (!ambiguous || path.extension() == ".gz");
}

absl::StatusOr<StoredArray> ParseBinary(std::string_view file, FileFormat format) {
  if (format == FileFormat::kBytes) return ParseByteTokens(file);
  if (format == FileFormat::kUint16) return ParseUint16Tokens(file);
  if (format == FileFormat::kLlmc) return ParseLlmcShard(file);
  return ParseRows(file);
}

}  // namespace

void FileSequence::Append(const DataFile& file) {
  files_.push_back(&file);
  starts_.push_back(starts_.back() + ElementCount(file.shape));
  // Rows of no elements take no space, so nothing else bounds their number.
  length_ = std::min(length_ + file.shape.front(), kMaxStoredElements);
}

std::string FileSequence::Describe() const {
  if (files_.size() == 1) return files_.front()->path;
  return absl::StrCat(files_.size(), " files from ", files_.front()->path);
}

absl::Status FileSequence::Read(int64_t first, int64_t count, DType dtype, std::byte* out) const {
  while (count > 0) {
    const auto index = std::ranges::upper_bound(starts_, first) - starts_.begin() - 1;
    const int64_t length = std::min(count, starts_[index + 1] - first);
    const auto read = [&](const auto& contents) {
      return contents.Read(first - starts_[index], length, dtype, out);
    };
    TROUPE_RETURN_IF_ERROR(
        Annotate(std::visit(read, files_[index]->contents), files_[index]->path));
    first += length;
    count -= length;
    out += length * SizeOf(dtype);
  }
  return absl::OkStatus();
}

absl::StatusOr<const DataFile*> DataFiles::Open(const std::filesystem::path& path,
                                                FileFormat format) {
  std::error_code error;
  const std::filesystem::path canonical = std::filesystem::canonical(path, error);
  const std::pair key(error ? path : canonical, format);
  if (const auto found = entries_.find(key); found != entries_.end()) return &found->second.file;
  absl::StatusOr<Entry> entry = Load(path, format);
  if (!entry.ok()) return Annotate(entry.status(), path.native());
  return &entries_.emplace(key, *std::move(entry)).first->second.file;
}

absl::StatusOr<DataFiles::Entry> DataFiles::Load(const std::filesystem::path& path,
                                                 FileFormat format) {
  TROUPE_ASSIGN_OR_RETURN(FileBytes bytes, FileBytes::Map(path));
  if (IsCompressed(bytes, path, format)) {
    TROUPE_ASSIGN_OR_RETURN(bytes, bytes.Gunzip());
  }
  DataFile file = {.path = path};
  if (format == FileFormat::kCharacters) {
    TROUPE_ASSIGN_OR_RETURN(Text text, Text::Scan(bytes.view(), vocabulary_));
    file.shape = {text.size()};
    file.contents = std::move(text);
  } else {
    TROUPE_ASSIGN_OR_RETURN(StoredArray array, ParseBinary(bytes.view(), format));
    file.shape = array.shape;
    file.contents = std::move(array);
  }
  return Entry{.bytes = std::move(bytes), .file = std::move(file)};
}

}  // namespace troupe
