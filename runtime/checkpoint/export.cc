#include "runtime/checkpoint/export.h"

#include <optional>
#include <utility>
#include <vector>

#include "comm/thread_transport.h"
#include "runtime/checkpoint/manifest.h"

namespace troupe {
namespace {

absl::StatusOr<StoredCheckpoint> Find(const std::filesystem::path& folder, const Notifier& notify) {
  if (IsCheckpoint(folder)) {
    absl::StatusOr<StoredCheckpoint> stored = StoredCheckpoint::Open(folder, 0, 1);
    if (!absl::IsDataLoss(stored.status())) return stored;
    if (!IsCheckpoint(folder)) return Refusal(folder.native(), ": was removed while it was read");
    return Refusal(folder.native(), ": is damaged: ", stored.status().message());
  }
  TROUPE_ASSIGN_OR_RETURN(std::optional<StoredCheckpoint> newest,
                          FindNewest(folder, *NewThreadTransports(1)[0], notify));
  if (!newest) return Refusal(folder.native(), ": has no checkpoint");
  return *std::move(newest);
}

}  // namespace

absl::Status ExportCheckpoint(const std::filesystem::path& folder,
                              const std::filesystem::path& file, const Notifier& notify) {
  if (IsCheckpoint(file.has_parent_path() ? file.parent_path() : ".")) {
    return Refusal(file.native(), ": is inside a checkpoint, which it could spoil");
  }
  TROUPE_ASSIGN_OR_RETURN(StoredCheckpoint stored, Find(folder, notify));
  if (const absl::Status frozen = stored.OpenFrozen(0, 1); !frozen.ok()) {
    if (!absl::IsDataLoss(frozen)) return frozen;
    return Refusal(stored.folder().native(),
                   ": its frozen weights are damaged: ", frozen.message());
  }
  proto::Manifest manifest = stored.manifest();
  manifest.clear_optimizer_state();
  const auto entry_of = [](const proto::Manifest::Tensor& tensor) {
    return TensorEntry{tensor.name(0),
                       static_cast<DType>(tensor.dtype()),
                       {tensor.shape().begin(), tensor.shape().end()}};
  };
  std::vector<TensorEntry> entries;
  for (const auto& variable : manifest.variable()) entries.push_back(entry_of(variable));
  TROUPE_ASSIGN_OR_RETURN(
      const std::unique_ptr<SafetensorsWriter> writer,
      SafetensorsWriter::Create(file, std::move(entries),
                                {manifest.metadata().begin(), manifest.metadata().end()}));
  TROUPE_RETURN_IF_ERROR(
      ForEachStateTensor(manifest, [&](const std::string& key, const auto& variable) {
        const TensorEntry entry = entry_of(variable);
        return stored.ReadPieces(key, entry.dtype, Region::Whole(entry.shape),
                                 [&](const Region& piece, const std::byte* values) {
                                   return writer->Write(entry.name, piece, values);
                                 });
      }));
  TROUPE_RETURN_IF_ERROR(writer->Commit());
  notify(absl::StrCat("wrote the weights after step ", manifest.step(), " to ", file.native()));
  return absl::OkStatus();
}

}  // namespace troupe
