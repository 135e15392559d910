#include "runtime/data/data_files.h"

#include <algorithm>
#include <string_view>
#include <system_error>

#include "runtime/data/formats.h"
#include "runtime/data/gzip.h"

namespace troupe {
namespace {

absl::StatusOr<InputFile> OpenDecompressed(const std::filesystem::path& path, FileFormat format) {
  TROUPE_ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  TROUPE_ASSIGN_OR_RETURN(const std::string start, file.Read(0, kGzipMagic.size()));
  // In these formats any bytes are tokens, gzip's magic number too, so the name must agree.
  const bool is_raw = format == FileFormat::kBytes || format == FileFormat::kUint16 ||
                      format == FileFormat::kUint32;
  if (start != kGzipMagic || (is_raw && path.extension() != ".gz")) return file;
  return Gunzip(std::move(file));
}

absl::StatusOr<StoredArray> ParseBinary(const InputFile& file, FileFormat format) {
  if (format == FileFormat::kBytes) return ParseRawTokens(file, ElementType::kU8);
  if (format == FileFormat::kUint16) return ParseRawTokens(file, ElementType::kU16);
  if (format == FileFormat::kUint32) return ParseRawTokens(file, ElementType::kU32);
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
      return contents.Read(files_[index]->bytes, first - starts_[index], length, dtype, out);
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
  if (const auto found = files_.find(key); found != files_.end()) return &found->second;
  absl::StatusOr<DataFile> file = Load(path, format);
  if (!file.ok()) return Annotate(file.status(), path.native());
  return &files_.emplace(key, *std::move(file)).first->second;
}

absl::StatusOr<DataFile> DataFiles::Load(const std::filesystem::path& path, FileFormat format) {
  DataFile file = {.path = path};
  TROUPE_ASSIGN_OR_RETURN(file.bytes, OpenDecompressed(path, format));
  if (format == FileFormat::kCharacters) {
    TROUPE_ASSIGN_OR_RETURN(Text text, Text::Scan(file.bytes, vocabulary_));
    file.shape = {text.size()};
    file.contents = std::move(text);
  } else {
    TROUPE_ASSIGN_OR_RETURN(StoredArray array, ParseBinary(file.bytes, format));
    if (array.is_scattered()) TROUPE_RETURN_IF_ERROR(file.bytes.Map());
    file.shape = array.shape;
    file.contents = std::move(array);
  }
  return file;
}

}  // namespace troupe
