#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "base/status.h"
#include "runtime/data/input_file.h"
#include "runtime/data/stored_array.h"
#include "runtime/data/text.h"

namespace troupe {

enum class FileFormat : uint8_t { kRows, kCharacters, kBytes, kUint16, kUint32, kLlmc };

struct DataFile {
  std::string path;
  InputFile bytes;
  Shape shape;  // A token file has one axis.
  std::variant<StoredArray, Text> contents;
};

// The elements of several files, one file after another.
class FileSequence {
 public:
  // `file` must outlive the sequence.
  void Append(const DataFile& file);

  // Along axis 0 of all files: their rows, or their tokens.
  int64_t length() const { return length_; }
  const std::vector<const DataFile*>& files() const { return files_; }
  // Names the files for a message.
  std::string Describe() const;
  absl::Status Read(int64_t first, int64_t count, DType dtype, std::byte* out) const;

 private:
  std::vector<const DataFile*> files_;
  std::vector<int64_t> starts_ = {0};  // Each file's first element, then the total.
  int64_t length_ = 0;
};

// Owns a job's data files, and opens, decompresses and scans each once however often it is named.
class DataFiles {
 public:
  DataFiles() = default;
  DataFiles(const DataFiles&) = delete;
  DataFiles& operator=(const DataFiles&) = delete;

  absl::StatusOr<const DataFile*> Open(const std::filesystem::path& path, FileFormat format);

  // The characters of every kCharacters file. Number them after the last Open, before any read.
  Vocabulary& vocabulary() { return vocabulary_; }

 private:
  absl::StatusOr<DataFile> Load(const std::filesystem::path& path, FileFormat format);

  std::map<std::pair<std::filesystem::path, FileFormat>, DataFile> files_;
  Vocabulary vocabulary_;
};

}  // namespace troupe
