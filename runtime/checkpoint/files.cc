#include "runtime/checkpoint/files.h"

#include <xxhash.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/json/json.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/data/atomic_file.h"
#include "runtime/data/file_bytes.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;
namespace json = google::protobuf::json;

constexpr const char* kManifest = "manifest.json";

std::string ShardsOf(int rank) { return absl::StrCat("rank-", rank, ".safetensors"); }
std::string ChecksumsOf(int rank) { return absl::StrCat("rank-", rank, ".xxh64"); }

absl::StatusOr<FileBytes> Map(const fs::path& folder, const std::string& name) {
  absl::StatusOr<FileBytes> bytes = FileBytes::Map(folder / name);
  if (!bytes.ok()) return Annotate(bytes.status(), name);
  return bytes;
}

// As `xxhsum` writes it.
absl::StatusOr<std::string> ChecksumLine(const fs::path& folder, const std::string& name) {
  TROUPE_ASSIGN_OR_RETURN(const FileBytes bytes, Map(folder, name));
  const uint64_t sum = XXH64(bytes.view().data(), bytes.view().size(), 0);
  return absl::StrCat(absl::Hex(sum, absl::kZeroPad16), "  ", name, "\n");
}

absl::Status CheckSum(const fs::path& folder, int rank, const std::string& name) {
  TROUPE_ASSIGN_OR_RETURN(const FileBytes sums, Map(folder, ChecksumsOf(rank)));
  TROUPE_ASSIGN_OR_RETURN(const std::string line, ChecksumLine(folder, name));
  if (absl::StrContains(sums.view(), line)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(name, " does not match its checksum"));
}

absl::Status WriteText(const fs::path& path, std::string_view text) {
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> file, AtomicFile::Create(path));
  TROUPE_RETURN_IF_ERROR(file->Append(text));
  return file->Commit();
}

absl::Status WriteShards(const fs::path& path, std::span<const HostShard> shards) {
  std::vector<TensorEntry> entries;
  entries.reserve(shards.size());
  for (const HostShard& shard : shards) {
    entries.push_back({absl::StrCat(shard.key, "@", absl::StrJoin(shard.region.start, ",")),
                       shard.dtype, shard.region.shape});
  }
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<SafetensorsWriter> writer,
                          SafetensorsWriter::Create(path, entries));
  for (size_t index = 0; index < shards.size(); ++index) {
    const TensorEntry& entry = entries[index];
    TROUPE_RETURN_IF_ERROR(
        writer->Write(entry.name, Region::Whole(entry.shape), shards[index].data));
  }
  return writer->Commit();
}

absl::Status AsDamage(const absl::Status& status) {
  return status.ok() ? status : absl::DataLossError(status.message());
}

}  // namespace

absl::Status WriteRankFiles(const fs::path& folder, int rank, const proto::Manifest& manifest,
                            std::span<const HostShard> shards) {
  TROUPE_RETURN_IF_ERROR(WriteShards(folder / ShardsOf(rank), shards));
  TROUPE_ASSIGN_OR_RETURN(std::string sums, ChecksumLine(folder, ShardsOf(rank)));
  if (rank == 0) {
    std::string text;
    TROUPE_RETURN_IF_ERROR(json::MessageToJsonString(
        manifest, &text, {.add_whitespace = true, .preserve_proto_field_names = true}));
    TROUPE_RETURN_IF_ERROR(WriteText(folder / kManifest, text));
    TROUPE_ASSIGN_OR_RETURN(const std::string line, ChecksumLine(folder, kManifest));
    sums += line;
  }
  return WriteText(folder / ChecksumsOf(rank), sums);
}

bool HasAllRankFiles(const fs::path& folder, int ranks) {
  std::error_code error;
  return std::ranges::all_of(std::views::iota(0, ranks), [&](int rank) {
    return fs::exists(folder / ChecksumsOf(rank), error);
  });
}

bool IsCheckpoint(const fs::path& folder) {
  std::error_code error;
  return fs::exists(folder / kManifest, error);
}

absl::StatusOr<StoredCheckpoint> StoredCheckpoint::Open(const fs::path& folder, int reader,
                                                        int readers) {
  StoredCheckpoint stored;
  stored.folder_ = folder;
  TROUPE_RETURN_IF_ERROR(AsDamage(CheckSum(folder, 0, kManifest)));
  TROUPE_RETURN_IF_ERROR(stored.ReadManifest());
  for (int rank = 0; rank < stored.manifest_.ranks(); ++rank) {
    if (rank % readers == reader) {
      TROUPE_RETURN_IF_ERROR(AsDamage(CheckSum(folder, rank, ShardsOf(rank))));
    }
    TROUPE_RETURN_IF_ERROR(AsDamage(stored.AddFile(rank)));
  }
  TROUPE_RETURN_IF_ERROR(AsDamage(
      ForEachStateTensor(stored.manifest_, [&](const std::string& key, const auto& tensor) {
        return stored.CheckWhole(key, {tensor.shape().begin(), tensor.shape().end()});
      })));
  return stored;
}

absl::Status StoredCheckpoint::ReadManifest() {
  TROUPE_ASSIGN_OR_RETURN(const FileBytes text, Map(folder_, kManifest));
  const absl::Status parsed =
      json::JsonStringToMessage(text.view(), &manifest_, {.ignore_unknown_fields = true});
  TROUPE_RETURN_IF_ERROR(AsDamage(Annotate(parsed, kManifest)));
  if (manifest_.format_version() > kCheckpointFormat) {
    return Refusal(folder_.native(), ": has format ", manifest_.format_version(),
                   ", from a newer Troupe; this one reads up to format ", kCheckpointFormat);
  }
  const auto unnamed = [](const auto& tensor) { return tensor.name().empty(); };
  if (manifest_.ranks() < 1 || manifest_.step() < 0 ||
      std::ranges::any_of(manifest_.variable(), unnamed) ||
      std::ranges::any_of(manifest_.optimizer_state(), unnamed)) {
    return absl::DataLossError(absl::StrCat(kManifest, " lacks its ranks, its step or a name"));
  }
  return absl::OkStatus();
}

absl::Status StoredCheckpoint::AddFile(int rank) {
  TROUPE_ASSIGN_OR_RETURN(files_.emplace_back(), SafetensorsReader::Open(folder_ / ShardsOf(rank)));
  const SafetensorsReader& file = *files_.back();
  for (const std::string& name : file.names()) {
    const size_t mark = name.rfind('@');
    Region region{{}, *file.FindShape(name)};
    for (const auto word : absl::StrSplit(name.substr(mark + 1), ',', absl::SkipEmpty())) {
      if (!absl::SimpleAtoi(word, &region.start.emplace_back())) {
        return Refusal(ShardsOf(rank), " has a shard with no position, '", name, "'");
      }
    }
    pieces_[name.substr(0, mark)].push_back({&file, name, std::move(region)});
  }
  return absl::OkStatus();
}

absl::Status StoredCheckpoint::CheckWhole(const std::string& key, const Shape& shape) {
  TROUPE_ASSIGN_OR_RETURN(int64_t missing, CheckedElementCount(shape));
  for (const Piece& piece : pieces_[key]) {
    TROUPE_RETURN_IF_ERROR(Annotate(CheckRegion(shape, piece.region), piece.name));
    missing -= ElementCount(piece.region.shape);
  }
  return missing == 0 ? absl::OkStatus() : Refusal("the shards of ", key, " do not add up to it");
}

absl::Status StoredCheckpoint::ReadPieces(
    const std::string& key, DType dtype, const Region& region,
    const std::function<absl::Status(const Region&, const std::byte*)>& visit) const {
  std::vector<std::byte> values;
  for (const Piece& piece : pieces_.at(key)) {
    const Region common = Intersect(piece.region, region);
    values.resize(ElementCount(common.shape) * SizeOf(dtype));
    if (values.empty()) continue;
    TROUPE_RETURN_IF_ERROR(
        piece.file->Read(piece.name, Within(piece.region, common), dtype, values.data()));
    TROUPE_RETURN_IF_ERROR(visit(common, values.data()));
  }
  return absl::OkStatus();
}

Region Within(const Region& outer, Region inner) {
  for (size_t axis = 0; axis < inner.start.size(); ++axis) inner.start[axis] -= outer.start[axis];
  return inner;
}

}  // namespace troupe
