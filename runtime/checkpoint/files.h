// The files of one checkpoint: a manifest, and each rank's shards and checksums.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "base/status.h"
#include "runtime/checkpoint/manifest.pb.h"
#include "runtime/data/safetensors.h"

namespace troupe {

// `inner`, counted from the start of `outer`.
Region Within(const Region& outer, Region inner);

// A box of a tensor.
struct TensorShard {
  std::string key;
  DType dtype = DType::kF32;
  Region region;
};
// Gives the dense values of the shard with this index, in host memory and until its next call.
using ShardValues = std::function<absl::StatusOr<const std::byte*>(size_t index)>;

// Writes one rank's files, and for rank 0 the manifest. Its checksums come last, after all else has
// reached the disk.
absl::Status WriteRankFiles(const std::filesystem::path& folder, int rank,
                            const proto::Manifest& manifest, std::span<const TensorShard> shards,
                            const ShardValues& values);
bool HasAllRankFiles(const std::filesystem::path& folder, int ranks);

// Whether the folder is one checkpoint, rather than a folder of them.
bool IsCheckpoint(const std::filesystem::path& folder);
// Whether the path is that of one of a checkpoint's own files.
bool IsCheckpointFile(const std::filesystem::path& path);

class StoredCheckpoint {
 public:
  // kDataLoss means that it is damaged: a file is missing, or a checksum or its structure is wrong.
  // A file that cannot be read just now is another error. Ranks share the work: each checks the
  // sums of every `readers`-th file of shards, starting with number `reader`.
  static absl::StatusOr<StoredCheckpoint> Open(const std::filesystem::path& folder, int reader,
                                               int readers);

  // Makes the variables in the manifest's frozen_folder readable too. It fails as Open does.
  absl::Status OpenFrozen(int reader, int readers);

  const std::filesystem::path& folder() const { return folder_; }
  const proto::Manifest& manifest() const { return manifest_; }

  // Calls visit(box, its dense values) for each stored shard's share of `region`.
  absl::Status ReadPieces(
      const std::string& key, DType dtype, const Region& region,
      const std::function<absl::Status(const Region&, const std::byte*)>& visit) const;

 private:
  struct Piece {
    const SafetensorsReader* file = nullptr;
    std::string name;
    Region region;
  };

  absl::Status ReadManifest(const InputFile& file);
  absl::Status AddFile(int rank);
  absl::Status CheckWhole(bool frozen);

  std::filesystem::path folder_;
  proto::Manifest manifest_;
  std::vector<std::unique_ptr<SafetensorsReader>> files_;
  std::map<std::string, std::vector<Piece>> pieces_;
};

}  // namespace troupe
