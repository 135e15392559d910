#include "runtime/checkpoint/files.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/json/json.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/data/atomic_file.h"
#include "runtime/data/input_file.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;
namespace json = google::protobuf::json;

constexpr const char* kManifest = "manifest.json";

std::string ShardsOf(int rank) { return absl::StrCat("rank-", rank, ".safetensors"); }
std::string ChecksumsOf(int rank) { return absl::StrCat("rank-", rank, ".xxh64"); }

// A file that is missing or empty is damage. One that merely cannot be opened may well be sound.
absl::StatusOr<InputFile> OpenPart(const fs::path& folder, const std::string& name) {
  absl::StatusOr<InputFile> file = InputFile::Open(folder / name);
  if (file.ok()) return file;
  std::error_code error;
  const bool is_empty = fs::file_size(folder / name, error) == 0;
  const bool is_lost = is_empty || error == std::errc::no_such_file_or_directory ||
                       error == std::errc::is_a_directory || error == std::errc::not_a_directory;
  if (!is_lost) return Annotate(file.status(), (folder / name).native());
  return absl::DataLossError(absl::StrCat(name, ": ", file.status().message()));
}

// As `xxhsum` writes it.
absl::StatusOr<std::string> ChecksumLine(const InputFile& file, const fs::path& path) {
  const absl::StatusOr<uint64_t> sum = file.Fingerprint(0, file.size(), file.size());
  if (!sum.ok()) return Annotate(sum.status(), path.native());
  return absl::StrCat(absl::Hex(*sum, absl::kZeroPad16), "  ", path.filename().native(), "\n");
}

absl::StatusOr<std::string> ChecksumLine(const fs::path& folder, const std::string& name) {
  TROUPE_ASSIGN_OR_RETURN(const InputFile file, OpenPart(folder, name));
  return ChecksumLine(file, folder / name);
}

// A file, and the list that its checksum must be in.
struct SummedFile {
  fs::path path;
  InputFile file;
  std::string sums;

  static absl::StatusOr<SummedFile> Open(const fs::path& folder, int rank,
                                         const std::string& name) {
    constexpr int64_t kLongestList = 4096;
    TROUPE_ASSIGN_OR_RETURN(const InputFile list, OpenPart(folder, ChecksumsOf(rank)));
    absl::StatusOr<std::string> sums = list.Read(0, kLongestList);
    if (!sums.ok()) return Annotate(sums.status(), (folder / ChecksumsOf(rank)).native());
    TROUPE_ASSIGN_OR_RETURN(InputFile file, OpenPart(folder, name));
    return SummedFile{folder / name, std::move(file), *std::move(sums)};
  }

  absl::Status Check() const {
    TROUPE_ASSIGN_OR_RETURN(const std::string line, ChecksumLine(file, path));
    if (absl::StrContains(sums, line)) return absl::OkStatus();
    return absl::DataLossError(
        absl::StrCat(path.filename().native(), " does not match its checksum"));
  }
};

// Ties a file of shards to its manifest, since its own checksums would fit in any checkpoint.
Metadata OriginOf(const proto::Manifest& manifest, int rank) {
  return {{"run", manifest.run()},
          {"step", absl::StrCat(manifest.step())},
          {"rank", absl::StrCat(rank)}};
}

absl::Status WriteText(const fs::path& path, std::string_view text) {
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> file, AtomicFile::Create(path));
  TROUPE_RETURN_IF_ERROR(file->Append(text));
  return file->Commit();
}

absl::Status WriteShards(const fs::path& path, std::span<const TensorShard> shards,
                         const ShardValues& values, const Metadata& origin) {
  std::vector<TensorEntry> entries;
  entries.reserve(shards.size());
  for (const TensorShard& shard : shards) {
    entries.push_back({absl::StrCat(shard.key, "@", absl::StrJoin(shard.region.start, ",")),
                       shard.dtype, shard.region.shape});
  }
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<SafetensorsWriter> writer,
                          SafetensorsWriter::Create(path, entries, origin));
  for (size_t index = 0; index < shards.size(); ++index) {
    const TensorEntry& entry = entries[index];
    TROUPE_ASSIGN_OR_RETURN(const std::byte* const data, values(index));
    TROUPE_RETURN_IF_ERROR(writer->Write(entry.name, Region::Whole(entry.shape), data));
  }
  return writer->Commit();
}

// For the outcome of parsing, where a refusal means that the contents are wrong.
absl::Status AsDamage(const absl::Status& status) {
  const bool is_damage = absl::IsInvalidArgument(status) || absl::IsOutOfRange(status);
  return is_damage ? absl::DataLossError(status.message()) : status;
}

}  // namespace

absl::Status WriteRankFiles(const fs::path& folder, int rank, const proto::Manifest& manifest,
                            std::span<const TensorShard> shards, const ShardValues& values) {
  TROUPE_RETURN_IF_ERROR(
      WriteShards(folder / ShardsOf(rank), shards, values, OriginOf(manifest, rank)));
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

bool IsCheckpointFile(const fs::path& path) {
  const std::string name = path.filename();
  return (name == kManifest || name.starts_with("rank-")) && HasAllRankFiles(path.parent_path(), 1);
}

absl::StatusOr<StoredCheckpoint> StoredCheckpoint::Open(const fs::path& folder, int reader,
                                                        int readers) {
  StoredCheckpoint stored;
  stored.folder_ = folder;
  TROUPE_ASSIGN_OR_RETURN(const SummedFile manifest, SummedFile::Open(folder, 0, kManifest));
  TROUPE_RETURN_IF_ERROR(manifest.Check());
  TROUPE_RETURN_IF_ERROR(stored.ReadManifest(manifest.file));
  // All files are opened before the slow part, so that a run may remove the folder meanwhile.
  std::vector<SummedFile> mine;
  for (int rank = 0; rank < stored.manifest_.ranks(); ++rank) {
    TROUPE_ASSIGN_OR_RETURN(SummedFile shards, SummedFile::Open(folder, rank, ShardsOf(rank)));
    if (rank % readers == reader) mine.push_back(std::move(shards));
    TROUPE_RETURN_IF_ERROR(AsDamage(stored.AddFile(rank)));
  }
  for (const SummedFile& shards : mine) TROUPE_RETURN_IF_ERROR(shards.Check());
  TROUPE_RETURN_IF_ERROR(AsDamage(stored.CheckWhole(/*frozen=*/false)));
  return stored;
}

absl::Status StoredCheckpoint::OpenFrozen(int reader, int readers) {
  if (manifest_.frozen_folder().empty()) return absl::OkStatus();
  const fs::path folder = folder_ / ".." / manifest_.frozen_folder();
  absl::StatusOr<StoredCheckpoint> frozen = Open(folder.lexically_normal(), reader, readers);
  if (!frozen.ok()) return Annotate(frozen.status(), folder.lexically_normal().native());
  std::ranges::move(frozen->files_, std::back_inserter(files_));
  pieces_.merge(frozen->pieces_);
  return AsDamage(CheckWhole(/*frozen=*/true));
}

absl::Status StoredCheckpoint::ReadManifest(const InputFile& file) {
  const absl::StatusOr<std::string> text = file.Read(0, file.size());
  if (!text.ok()) return Annotate(text.status(), (folder_ / kManifest).native());
  const absl::Status parsed =
      json::JsonStringToMessage(*text, &manifest_, {.ignore_unknown_fields = true});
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
  if (manifest_.format_version() > 1 &&
      !std::ranges::includes(file.metadata(), OriginOf(manifest_, rank))) {
    return Refusal(ShardsOf(rank), " belongs to another run, step or rank");
  }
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

// Checks either the tensors that are in the frozen folder, or the others.
absl::Status StoredCheckpoint::CheckWhole(bool frozen) {
  return ForEachStateTensor(
      manifest_, [&](const std::string& key, const auto& tensor) -> absl::Status {
        if (frozen != (tensor.has_fingerprint() && !manifest_.frozen_folder().empty())) {
          return absl::OkStatus();
        }
        const Shape shape(tensor.shape().begin(), tensor.shape().end());
        TROUPE_ASSIGN_OR_RETURN(int64_t missing, CheckedElementCount(shape));
        for (const Piece& piece : pieces_[key]) {
          TROUPE_RETURN_IF_ERROR(Annotate(CheckRegion(shape, piece.region), piece.name));
          missing -= ElementCount(piece.region.shape);
        }
        if (missing == 0) return absl::OkStatus();
        return Refusal("the shards of ", key, " do not add up to it");
      });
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
