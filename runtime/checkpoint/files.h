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

// A box of a tensor, densely in host memory.
struct HostShard {
  std::string key;
  DType dtype = DType::kF32;
  Region region;
  std::byte* data = nullptr;
};

// Writes one rank's files, and for rank 0 the manifest. Its checksums come last, after all else has
// reached the disk.
absl::Status WriteRankFiles(const std::filesystem::path& folder, int rank,
                            const proto::Manifest& manifest, std::span<const HostShard> shards);
bool HasAllRankFiles(const std::filesystem::path& folder, int ranks);

// Whether the folder is one checkpoint, rather than a folder of them.
bool IsCheckpoint(const std::filesystem::path& folder);

class StoredCheckpoint {
 public:
  // kDataLoss means that it is damaged. Ranks share the work: each checks the sums of every
  // `readers`-th file of shards, starting with number `reader`.
  static absl::StatusOr<StoredCheckpoint> Open(const std::filesystem::path& folder, int reader,
                                               int readers);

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

  absl::Status ReadManifest();
  absl::Status AddFile(int rank);
  absl::Status CheckWhole(const std::string& key, const Shape& shape);

  std::filesystem::path folder_;
  proto::Manifest manifest_;
  std::vector<std::unique_ptr<SafetensorsReader>> files_;
  std::map<std::string, std::vector<Piece>> pieces_;
};

}  // namespace troupe
