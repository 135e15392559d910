#include "runtime/checkpoint/checkpointer.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include "comm/host_collectives.h"
#include "job/plan/plan.h"
#include "runtime/checkpoint/manifest.h"

namespace troupe {

Checkpointer::Checkpointer(const proto::RunOptions& options, Rank& rank, Notifier notify)
    : rank_(rank),
      notify_(std::move(notify)),
      keep_(options.checkpoint_keep() > 0 ? options.checkpoint_keep() : 3),
      is_periodic_(options.checkpoint_every() > 0) {}

absl::StatusOr<std::unique_ptr<Checkpointer>> Checkpointer::Open(const proto::RunOptions& options,
                                                                 Rank& rank, Notifier notify) {
  std::unique_ptr<Checkpointer> checkpointer(new Checkpointer(options, rank, std::move(notify)));
  TROUPE_ASSIGN_OR_RETURN(
      checkpointer->store_,
      CheckpointStore::Open(options.checkpoint_dir(), *rank.host, checkpointer->notify_));
  return checkpointer;
}

absl::Status Checkpointer::SetState(const StateView& state, const proto::Job& job,
                                    int64_t batches_per_epoch) {
  // The writer reads the manifest and the copy that are about to be replaced.
  TROUPE_RETURN_IF_ERROR(Finish());
  state_ = state;
  manifest_ = ManifestOf(job, *state.plan, host().size(), batches_per_epoch);
  // The copy is allocated now, so that a lack of memory costs no training.
  return AgreeOn(host(), AllocateCopy());
}

absl::StatusOr<std::optional<int64_t>> Checkpointer::Resume(int64_t last_step) {
  TROUPE_ASSIGN_OR_RETURN(const std::optional<StoredCheckpoint> stored,
                          FindNewest(store_->folder(), host(), notify_));
  if (!stored) return std::nullopt;
  const std::string& name = stored->folder().native();
  const int64_t step = stored->manifest().step();
  TROUPE_RETURN_IF_ERROR(Annotate(CheckSameModel(stored->manifest(), manifest_), name));
  if (step > last_step) {
    return Refusal(name, ": is past step ", last_step,
                   ", where this run would end. Raise --steps, ",
                   "or take its weights with 'troupe export'");
  }
  absl::Status status = Annotate(Restore(*stored), name);
  if (status.ok() && host().rank() == 0) status = store_->SetAsideAfter(step);
  TROUPE_RETURN_IF_ERROR(AgreeOn(host(), status));

  SetStep(manifest_, step);
  const std::string changes = DescribeChanges(stored->manifest(), manifest_);
  notify_(absl::StrCat("resuming after step ", step, " from ", name,
                       changes.empty() ? "" : ", with changes: ", changes));
  stored_step_ = step;
  return step;
}

absl::Status Checkpointer::Restore(const StoredCheckpoint& stored) const {
  TROUPE_RETURN_IF_ERROR(stream().Bind());
  std::vector<std::byte> values;
  return ForEachStateTensor(*state_.plan, [&](const std::string& key, const auto& tensor) {
    if (!tensor.has_shard()) return absl::OkStatus();
    const Region shard = RegionOf(tensor.shard());
    const auto dtype = static_cast<DType>(tensor.dtype());
    const int64_t size = SizeOf(dtype);
    values.resize(BytesOf(tensor.shard()));
    TROUPE_RETURN_IF_ERROR(
        stored.ReadPieces(key, dtype, shard, [&](const Region& piece, const std::byte* from) {
          ForEachRun(shard.shape, Within(shard, piece), [&](int64_t first, int64_t count) {
            std::memcpy(&values[first * size], from, count * size);
            from += count * size;
          });
          return absl::OkStatus();
        }));
    TROUPE_RETURN_IF_ERROR(
        stream().Copy(state_.AddressOf(tensor), values.data(), std::ssize(values)));
    return stream().Synchronize();
  });
}

absl::Status Checkpointer::AllocateCopy() {
  shards_.clear();
  sources_.clear();
  copy_ = nullptr;
  Shape offsets = {0};
  TROUPE_RETURN_IF_ERROR(
      ForEachStateTensor(*state_.plan, [&](const std::string& key, const auto& tensor) {
        if (!tensor.first_replica() || BytesOf(tensor.shard()) == 0) return absl::OkStatus();
        shards_.push_back({key, static_cast<DType>(tensor.dtype()), RegionOf(tensor.shard())});
        sources_.push_back(state_.AddressOf(tensor));
        offsets.push_back(offsets.back() + RoundUp(BytesOf(tensor.shard()), kBufferAlignment));
        return absl::OkStatus();
      }));
  TROUPE_ASSIGN_OR_RETURN(copy_, rank_.device->AllocateHost(offsets.back()));
  for (size_t index = 0; index < shards_.size(); ++index) {
    shards_[index].data = copy_.get() + offsets[index];
  }
  // Faulting the pages in would take the first checkpoint longer than its copying.
  if (is_periodic_) std::fill_n(copy_.get(), offsets.back(), std::byte());
  return absl::OkStatus();
}

absl::Status Checkpointer::CopyState() {
  TROUPE_RETURN_IF_ERROR(stream().Bind());
  for (size_t index = 0; index < shards_.size(); ++index) {
    const HostShard& shard = shards_[index];
    TROUPE_RETURN_IF_ERROR(stream().Copy(shard.data, sources_[index],
                                         ElementCount(shard.region.shape) * SizeOf(shard.dtype)));
  }
  return stream().Synchronize();
}

absl::Status Checkpointer::Begin(int64_t step) {
  TROUPE_RETURN_IF_ERROR(Finish());
  if (std::exchange(stored_step_, step) == step) return absl::OkStatus();
  SetStep(manifest_, step);
  writing_ = true;
  const auto write = [this, copied = CopyState()] {
    status_ = copied.ok() ? Write() : copied;
    failed_ = !status_.ok();
  };
  try {
    writer_ = std::jthread(write);
  } catch (const std::system_error&) {
    write();  // There is no thread to be had.
  }
  return absl::OkStatus();
}

// The transport belongs to the steps, so the ranks meet in the folder: the last to end publishes.
absl::Status Checkpointer::Write() const {
  const std::filesystem::path draft = store_->DraftOf(manifest_.step());
  std::error_code error;
  std::filesystem::create_directory(draft, error);
  if (error) return absl::UnavailableError(absl::StrCat(draft.native(), ": ", error.message()));
  TROUPE_RETURN_IF_ERROR(WriteRankFiles(draft, host().rank(), manifest_, shards_));
  if (!HasAllRankFiles(draft, host().size())) return absl::OkStatus();
  return store_->Publish(manifest_.step(), keep_);
}

absl::Status Checkpointer::Finish() {
  if (!std::exchange(writing_, false)) return status_;
  if (writer_.joinable()) writer_.join();
  const int64_t step = manifest_.step();
  absl::Status status = AgreeOn(host(), status_);
  // On a network file system, the last ranks may each have missed the other's files.
  if (host().rank() == 0 && status.ok()) status = store_->Publish(step, keep_);
  if (host().rank() == 0 && !status.ok()) store_->DiscardDraft(step);
  status_ = AgreeOn(host(), status);
  if (status_.ok()) return status_;
  return status_ = absl::UnavailableError(absl::StrCat("could not write the checkpoint of step ",
                                                       step, ": ", status_.message(),
                                                       ". Earlier checkpoints are untouched"));
}

}  // namespace troupe
