#include "runtime/checkpoint/frozen.h"

#include <xxhash.h>

#include <cstring>
#include <filesystem>
#include <span>
#include <system_error>
#include <vector>

#include "base/list_of.h"
#include "comm/host_collectives.h"
#include "job/plan/plan.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/data/atomic_file.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

bool SavesShard(const proto::StoredTensor& tensor) {
  return tensor.first_replica() && BytesOf(tensor.shard()) > 0;
}

absl::Status Download(const StateView& state, Rank& rank, const proto::StoredTensor& tensor,
                      std::vector<std::byte>& values) {
  Stream& stream = *rank.streams[proto::Actor::COMPUTE];
  values.resize(BytesOf(tensor.shard()));
  TROUPE_RETURN_IF_ERROR(stream.Bind());
  TROUPE_RETURN_IF_ERROR(stream.Copy(values.data(), state.AddressOf(tensor), std::ssize(values)));
  return stream.Synchronize();
}

// A sum over the elements can be taken shard by shard. Each term mixes an element's bits with its
// position, so that moving values about changes the sum too.
template <typename Bits>
uint64_t SumOfHashes(const proto::StoredTensor& tensor, const std::byte* values) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  constexpr uint64_t kMixer = 0xD6E8FEB86659FD93;
  uint64_t sum = 0;
  const Shape whole(tensor.shape().begin(), tensor.shape().end());
  ForEachRun(whole, RegionOf(tensor.shard()), [&](int64_t first, int64_t count) {
    for (uint64_t position = first + 1; count > 0; --count, ++position, values += sizeof(Bits)) {
      Bits bits = 0;
      std::memcpy(&bits, values, sizeof(Bits));
      uint64_t hash = ((position * kOdd) ^ bits) * kMixer;
      hash = (hash ^ (hash >> 32U)) * kMixer;
      sum += hash ^ (hash >> 32U);
    }
  });
  return sum;
}

uint64_t SumOfHashes(const proto::StoredTensor& tensor, const std::byte* values) {
  const int64_t size = SizeOf(static_cast<DType>(tensor.dtype()));
  if (size == 1) return SumOfHashes<uint8_t>(tensor, values);
  if (size == 2) return SumOfHashes<uint16_t>(tensor, values);
  return size == 4 ? SumOfHashes<uint32_t>(tensor, values) : SumOfHashes<uint64_t>(tensor, values);
}

absl::Status FolderError(const fs::path& folder, const std::error_code& error) {
  if (!error) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("cannot make ", folder.native(), ": ", error.message()));
}

// The folder has the form of a checkpoint. Shards go through the host one at a time.
absl::Status WriteFrozen(const StateView& state, Rank& rank, const proto::Manifest& manifest,
                         const fs::path& folder) {
  Transport& host = *rank.host;
  const bool leads = host.rank() == 0;
  const fs::path draft = folder.parent_path() / "frozen.partial";
  std::error_code error;
  if (leads) fs::remove_all(draft, error);
  if (leads) fs::create_directory(draft, error);
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, FolderError(draft, error)));

  const Fingerprints frozen = FingerprintsIn(manifest);
  std::vector<const proto::StoredTensor*> tensors;
  std::vector<TensorShard> shards;
  for (const proto::StoredTensor& tensor : state.plan->variable()) {
    if (!frozen.contains(tensor.name(0)) || !SavesShard(tensor)) continue;
    tensors.push_back(&tensor);
    shards.push_back({KeyOfVariable(tensor.name(0)), static_cast<DType>(tensor.dtype()),
                      RegionOf(tensor.shard())});
  }
  std::vector<std::byte> values;
  const auto download = [&](size_t index) -> absl::StatusOr<const std::byte*> {
    TROUPE_RETURN_IF_ERROR(Download(state, rank, *tensors[index], values));
    return values.data();
  };
  const absl::Status written =
      AgreeOn(host, WriteRankFiles(draft, host.rank(), manifest, shards, download));
  if (!written.ok()) {
    if (leads) fs::remove_all(draft, error);
    return absl::UnavailableError(
        absl::StrCat("could not store the frozen weights: ", written.message()));
  }
  if (leads) fs::rename(draft, folder, error);
  if (leads) SyncFolder(folder.parent_path());
  return AgreeOn(host, FolderError(folder, error));
}

}  // namespace

VariableNames FrozenVariablesOf(const proto::Plan& plan) {
  VariableNames names;
  for (const proto::StoredTensor& variable : plan.variable()) {
    if (variable.change() == proto::StoredTensor::NONE) names.insert(variable.name(0));
  }
  return names;
}

VariableNames SuppliedByJob(const proto::Plan& plan, const FrozenSource& source,
                            const proto::Manifest& stored) {
  std::map<std::string, const proto::Manifest::Tensor*> before;
  for (const proto::Manifest::Tensor& tensor : stored.variable()) before[tensor.name(0)] = &tensor;
  VariableNames names;
  for (const proto::StoredTensor& variable : plan.variable()) {
    const proto::Manifest::Tensor& earlier = *before.at(variable.name(0));
    // Format 1 does not say which variables were frozen, or where they came from.
    const bool was_frozen = earlier.has_fingerprint() || stored.format_version() == 1;
    const bool has_same_init = earlier.has_fingerprint() && !earlier.loaded() &&
                               variable.init().kind_case() != proto::Init::KIND_NOT_SET;
    if (variable.change() == proto::StoredTensor::NONE && was_frozen &&
        (source.loaded.contains(variable.name(0)) || has_same_init)) {
      names.insert(variable.name(0));
    }
  }
  return names;
}

absl::StatusOr<Fingerprints> FingerprintVariables(const StateView& state, Rank& rank,
                                                  const VariableNames& names) {
  Fingerprints sums;
  if (names.empty()) return sums;
  absl::Status status;
  std::vector<std::byte> values;
  for (const proto::StoredTensor& variable : state.plan->variable()) {
    if (!names.contains(variable.name(0))) continue;
    uint64_t& sum = sums[variable.name(0)];
    if (!SavesShard(variable)) continue;
    status.Update(Download(state, rank, variable, values));
    sum = SumOfHashes(variable, values.data());
  }
  TROUPE_RETURN_IF_ERROR(AgreeOn(*rank.host, status));
  std::string mine;
  for (auto& [name, sum] : sums) {
    mine.append(reinterpret_cast<const char*>(&sum), sizeof(sum));
    sum = 0;
  }
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> all, AllGatherStrings(*rank.host, mine));
  for (std::string_view terms : all) {
    for (auto& [name, sum] : sums) {
      sum += LittleEndian(terms.substr(0, sizeof(sum)));
      terms.remove_prefix(sizeof(sum));
    }
  }
  return sums;
}

Fingerprints FingerprintsIn(const proto::Manifest& manifest) {
  Fingerprints fingerprints;
  for (const proto::Manifest::Tensor& variable : manifest.variable()) {
    if (variable.has_fingerprint()) fingerprints[variable.name(0)] = variable.fingerprint();
  }
  return fingerprints;
}

absl::Status CheckSameValues(const Fingerprints& of_job, const Fingerprints& stored) {
  std::vector<std::string> different;
  for (const auto& [name, fingerprint] : of_job) {
    if (stored.at(name) != fingerprint) different.push_back(name);
  }
  if (different.empty()) return absl::OkStatus();
  return Refusal("was trained on other frozen weights: the job has other values for ",
                 ListOf(different),
                 ". Give the job the weights that it started from, or a folder of its own");
}

absl::StatusOr<std::string> StoreFrozen(const StateView& state, Rank& rank,
                                        const proto::Manifest& manifest,
                                        const CheckpointStore& store, const Notifier& notify) {
  proto::Manifest own;
  own.set_format_version(kCheckpointFormat);
  own.set_ranks(manifest.ranks());
  own.set_run(manifest.run());
  uint64_t hash = 0;
  for (const proto::Manifest::Tensor& variable : manifest.variable()) {
    if (!variable.has_fingerprint()) continue;
    *own.add_variable() = variable;
    const std::string text = absl::StrCat(variable.name(0), " ", variable.dtype(), " ",
                                          ToString(variable.shape()), variable.fingerprint());
    hash += XXH64(text.data(), text.size(), 0);
  }
  const std::string name = absl::StrCat("frozen-", absl::Hex(hash, absl::kZeroPad16));
  const fs::path folder = store.folder() / name;

  Transport& host = *rank.host;
  const absl::Status found =
      AgreeOn(host, StoredCheckpoint::Open(folder, host.rank(), host.size()).status());
  if (found.ok()) return name;
  if (!absl::IsDataLoss(found)) return found;
  absl::Status freed;
  if (std::error_code ignored; host.rank() == 0 && fs::exists(folder, ignored)) {
    notify(
        absl::StrCat("writing ", folder.native(), " again, as it is damaged: ", found.message()));
    freed = SetAside(folder);
  }
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, freed));
  TROUPE_RETURN_IF_ERROR(WriteFrozen(state, rank, own, folder));
  return name;
}

}  // namespace troupe
