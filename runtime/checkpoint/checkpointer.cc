#include "runtime/checkpoint/checkpointer.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include "comm/host_collectives.h"
#include "job/plan/plan.h"
#include "runtime/checkpoint/changes.h"
#include "runtime/checkpoint/manifest.h"

namespace troupe {
namespace {

// A checkpoint that holds its own frozen variables can be copied alone, so small ones stay in it.
VariableNames WorthStoringOnce(const proto::Plan& plan) {
  constexpr int64_t kLeastBytes = int64_t{64} << 10U;
  VariableNames frozen = FrozenVariablesOf(plan);
  int64_t bytes = 0;
  for (const proto::StoredTensor& variable : plan.variable()) {
    if (!frozen.contains(variable.name(0))) continue;
    bytes += ElementCount(variable.shape()) * SizeOf(static_cast<DType>(variable.dtype()));
  }
  return bytes > kLeastBytes ? frozen : VariableNames();
}

bool IsAmong(const VariableNames& names, const std::string& key,
             const proto::StoredTensor& tensor) {
  return names.contains(tensor.name(0)) && key == KeyOfVariable(tensor.name(0));
}

}  // namespace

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

absl::Status Checkpointer::SetState(const StateView& state, CheckpointedRun run) {
  // The writer reads the manifest and the copy that are about to be replaced.
  TROUPE_RETURN_IF_ERROR(Finish());
  state_ = state;
  frozen_ = std::move(run.frozen);
  stores_frozen_ = run.stores_frozen;
  stored_once_ = frozen_ ? WorthStoringOnce(*state.plan) : VariableNames();
  ops_ = FingerprintedOps(*run.job);
  manifest_ = ManifestOf(*state.plan, host().size(), run.batches_per_epoch);
  manifest_.set_run(store_->run());
  manifest_.mutable_input_fingerprint()->Assign(run.input_fingerprints.begin(),
                                                run.input_fingerprints.end());
  DescribeJob(*run.job, manifest_);
  // The copy is allocated now, so that a lack of memory costs no training.
  return AgreeOn(host(), AllocateCopy());
}

absl::StatusOr<std::optional<Resumption>> Checkpointer::Resume(int64_t last_step) {
  TROUPE_ASSIGN_OR_RETURN(std::optional<StoredCheckpoint> stored,
                          FindNewest(store_->folder(), host(), notify_));
  if (!stored) return std::nullopt;
  const std::string& name = stored->folder().native();
  const proto::Manifest& before = stored->manifest();
  const int64_t step = before.step();
  TROUPE_RETURN_IF_ERROR(Annotate(CheckSameModel(before, manifest_), name));
  if (step > last_step) {
    return Refusal(name, ": is past step ", last_step,
                   ", where this run would end. Raise --steps, ",
                   "or take its weights with 'troupe export'");
  }
  TROUPE_RETURN_IF_ERROR(Annotate(Restore(*stored), name));
  TROUPE_RETURN_IF_ERROR(
      AgreeOn(host(), host().rank() == 0 ? store_->SetAsideAfter(step) : absl::OkStatus()));
  for (const proto::Manifest::Tensor& variable : before.variable()) {
    // Values that training has made are not those of an init either.
    const bool is_from_init = variable.has_fingerprint() && !variable.loaded();
    if (frozen_ && !is_from_init) frozen_->loaded.insert(variable.name(0));
  }

  SetStep(manifest_, step);
  const std::string changes = DescribeChanges(before, manifest_, ops_);
  notify_(absl::StrCat("resuming after step ", step, " from ", name,
                       changes.empty() ? "" : ", with changes: ", changes));
  stored_step_ = step;
  manifest_.mutable_metadata()->insert(before.metadata().begin(), before.metadata().end());
  return Resumption{
      name, step, before.evaluated(), {before.metadata().begin(), before.metadata().end()}};
}

absl::Status Checkpointer::Start(const Metadata& metadata) {
  manifest_.clear_metadata();
  manifest_.mutable_metadata()->insert(metadata.begin(), metadata.end());
  if (!frozen_) return absl::OkStatus();
  TROUPE_ASSIGN_OR_RETURN(const Fingerprints fingerprints,
                          FingerprintVariables(state_, rank_, FrozenVariablesOf(*state_.plan)));
  for (proto::Manifest::Tensor& variable : *manifest_.mutable_variable()) {
    const auto found = fingerprints.find(variable.name(0));
    if (found == fingerprints.end()) continue;
    variable.set_fingerprint(found->second);
    variable.set_loaded(frozen_->loaded.contains(variable.name(0)));
  }
  if (stored_once_.empty()) return absl::OkStatus();
  if (!stores_frozen_) {
    manifest_.set_frozen_folder("frozen-weights-were-not-stored");
    return absl::OkStatus();
  }
  TROUPE_ASSIGN_OR_RETURN(*manifest_.mutable_frozen_folder(),
                          StoreFrozen(state_, rank_, manifest_, *store_, notify_));
  return absl::OkStatus();
}

absl::Status Checkpointer::Restore(StoredCheckpoint& stored) const {
  VariableNames supplied;
  if (frozen_) {
    supplied = SuppliedByJob(*state_.plan, *frozen_, stored.manifest());
    TROUPE_RETURN_IF_ERROR(AgreeOn(host(), frozen_->initialize(supplied)));
  }
  TROUPE_ASSIGN_OR_RETURN(const Fingerprints of_job, FingerprintVariables(state_, rank_, supplied));
  if (stored.manifest().format_version() == 1) {
    // It has no fingerprints, so they are taken of what it restores.
    TROUPE_RETURN_IF_ERROR(AgreeOn(host(), Upload(stored, {})));
    TROUPE_ASSIGN_OR_RETURN(const Fingerprints restored,
                            FingerprintVariables(state_, rank_, supplied));
    return CheckSameValues(of_job, restored);
  }
  const Fingerprints earlier = FingerprintsIn(stored.manifest());
  TROUPE_RETURN_IF_ERROR(CheckSameValues(of_job, earlier));
  if (of_job.size() < earlier.size()) {
    const absl::Status opened = AgreeOn(host(), stored.OpenFrozen(host().rank(), host().size()));
    if (absl::IsDataLoss(opened)) {
      return Refusal("its frozen weights are damaged: ", opened.message(),
                     ". Give the run the --load that it started from");
    }
    TROUPE_RETURN_IF_ERROR(opened);
  }
  return AgreeOn(host(), Upload(stored, supplied));
}

absl::Status Checkpointer::Upload(const StoredCheckpoint& stored,
                                  const VariableNames& except) const {
  TROUPE_RETURN_IF_ERROR(stream().Bind());
  std::vector<std::byte> values;
  return ForEachStateTensor(*state_.plan, [&](const std::string& key, const auto& tensor) {
    if (!tensor.has_shard() || IsAmong(except, key, tensor)) return absl::OkStatus();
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
  offsets_ = {0};
  TROUPE_RETURN_IF_ERROR(
      ForEachStateTensor(*state_.plan, [&](const std::string& key, const auto& tensor) {
        if (!tensor.first_replica() || BytesOf(tensor.shard()) == 0 ||
            IsAmong(stored_once_, key, tensor))
          return absl::OkStatus();
        shards_.push_back({key, static_cast<DType>(tensor.dtype()), RegionOf(tensor.shard())});
        sources_.push_back(state_.AddressOf(tensor));
        offsets_.push_back(offsets_.back() + RoundUp(BytesOf(tensor.shard()), kBufferAlignment));
        return absl::OkStatus();
      }));
  TROUPE_ASSIGN_OR_RETURN(copy_, rank_.device->AllocateHost(offsets_.back()));
  // Faulting the pages in would take the first checkpoint longer than its copying.
  if (is_periodic_) std::fill_n(copy_.get(), offsets_.back(), std::byte());
  return absl::OkStatus();
}

absl::Status Checkpointer::CopyState() {
  TROUPE_RETURN_IF_ERROR(stream().Bind());
  for (size_t index = 0; index < shards_.size(); ++index) {
    const TensorShard& shard = shards_[index];
    TROUPE_RETURN_IF_ERROR(stream().Copy(copy_.get() + offsets_[index], sources_[index],
                                         ElementCount(shard.region.shape) * SizeOf(shard.dtype)));
  }
  return stream().Synchronize();
}

absl::Status Checkpointer::Begin(const CheckpointStep& step) {
  TROUPE_RETURN_IF_ERROR(Finish());
  if (std::exchange(stored_step_, step.step) == step.step) return absl::OkStatus();
  SetStep(manifest_, step.step);
  manifest_.set_evaluated(step.evaluated);
  manifest_.set_script_state(step.script_state);
  kept_after_writing_ = step.keeps_earlier ? INT_MAX : keep_;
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
  const auto values = [this](size_t index) { return copy_.get() + offsets_[index]; };
  TROUPE_RETURN_IF_ERROR(WriteRankFiles(draft, host().rank(), manifest_, shards_, values));
  if (!HasAllRankFiles(draft, host().size())) return absl::OkStatus();
  return store_->Publish(manifest_.step(), kept_after_writing_);
}

absl::Status Checkpointer::Finish() {
  if (!std::exchange(writing_, false)) return status_;
  if (writer_.joinable()) writer_.join();
  const int64_t step = manifest_.step();
  absl::Status status = AgreeOn(host(), status_);
  // On a network file system, the last ranks may each have missed the other's files.
  if (host().rank() == 0 && status.ok()) status = store_->Publish(step, kept_after_writing_);
  if (host().rank() == 0 && !status.ok()) store_->DiscardDraft(step);
  status_ = AgreeOn(host(), status);
  if (status_.ok()) return status_;
  return status_ = absl::UnavailableError(absl::StrCat("could not write the checkpoint of step ",
                                                       step, ": ", status_.message(),
                                                       ". Earlier checkpoints are untouched"));
}

}  // namespace troupe
