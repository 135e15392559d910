// Files of named tensors: an 8-byte length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "base/status.h"
#include "runtime/data/atomic_file.h"
#include "runtime/data/input_file.h"
#include "runtime/data/stored_array.h"

namespace troupe {

struct TensorEntry {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
};

// The text that a file keeps beside its tensors. Keys and values are UTF-8.
using Metadata = std::map<std::string, std::string>;

struct SafetensorsHeader {
  struct Tensor {
    StoredArray array;
    // The name of a dtype that Troupe cannot convert, or empty. Only reading it is an error.
    std::string unknown_dtype;
  };
  std::map<std::string, Tensor> tensors;
  Metadata metadata;
};

// Checks the whole header against the file's size. Errors leave out the file's name.
absl::StatusOr<SafetensorsHeader> ParseSafetensors(const InputFile& file);

// The JSON index of a model that is spread over several files: the names of the tensors in each
// file. A file's name is relative to the index's folder, and stays inside it.
using SafetensorsIndex = std::map<std::string, std::vector<std::string>>;
absl::StatusOr<SafetensorsIndex> ParseSafetensorsIndex(std::string_view file);

// Thread-safe.
class SafetensorsReader {
 public:
  static absl::StatusOr<std::unique_ptr<SafetensorsReader>> Open(const std::filesystem::path& path);
  // Also takes an index, or a folder with model.safetensors or model.safetensors.index.json.
  static absl::StatusOr<std::unique_ptr<SafetensorsReader>> OpenModel(std::filesystem::path path);

  const std::string& path() const { return path_; }
  // Of every file that holds a tensor, and of the index if there is one.
  const std::vector<std::filesystem::path>& paths() const { return paths_; }
  const Metadata& metadata() const { return metadata_; }
  // Sorted.
  std::vector<std::string> names() const;
  // Null when the file has no such tensor.
  const Shape* FindShape(std::string_view name) const;
  // Writes `region` of a tensor densely, converted from whatever type it is stored in.
  absl::Status Read(std::string_view name, const Region& region, DType dtype, void* out) const;
  // Of the tensors' names and shapes, and a sample of their bytes.
  absl::StatusOr<uint64_t> Fingerprint() const;

 private:
  struct Located {
    const InputFile* file = nullptr;
    SafetensorsHeader::Tensor tensor;
  };
  using Tensors = std::map<std::string, Located, std::less<>>;

  explicit SafetensorsReader(std::string path) : path_(std::move(path)) {}

  absl::StatusOr<Tensors> AddFile(const std::filesystem::path& path);

  std::string path_;
  std::vector<std::filesystem::path> paths_;
  std::deque<InputFile> files_;
  Tensors tensors_;
  Metadata metadata_;
};

// Without a successful Commit, an earlier file at the path stays as it was. One thread at a time
// uses it.
class SafetensorsWriter {
 public:
  // Fails now if the path cannot be written or the disk has no room for the tensors.
  static absl::StatusOr<std::unique_ptr<SafetensorsWriter>> Create(
      const std::filesystem::path& path, std::vector<TensorEntry> entries,
      const Metadata& metadata = {});

  // Stores `region` of a tensor from dense `data` of the tensor's dtype. Any order will do.
  absl::Status Write(std::string_view name, const Region& region, const void* data);
  // Fails if a tensor was given fewer elements than it has.
  absl::Status Commit();

 private:
  struct Slot {
    TensorEntry entry;
    int64_t offset = 0;  // From the start of the data.
    int64_t written = 0;
  };

  explicit SafetensorsWriter(std::string path) : path_(std::move(path)) {}

  std::string path_;
  std::unique_ptr<AtomicFile> file_;
  std::map<std::string, Slot, std::less<>> slots_;
  int64_t data_start_ = 0;
};

}  // namespace troupe
