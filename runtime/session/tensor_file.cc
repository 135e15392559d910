#include "runtime/session/tensor_file.h"

#include <utility>
#include <vector>

#include "base/host_stream.h"
#include "comm/host_collectives.h"
#include "job/plan/plan.h"

namespace troupe {

absl::StatusOr<TensorFile> TensorFile::Open(const std::string& path, const proto::Plan& plan,
                                            const Tensors& tensors, const Metadata& metadata) {
  TensorFile file;
  file.tensors_ = &tensors;
  if (plan.rank() != 0) return file;
  std::vector<TensorEntry> entries;
  for (const proto::StoredTensor& tensor : tensors) {
    entries.push_back({tensor.name(0),
                       static_cast<DType>(tensor.dtype()),
                       {tensor.shape().begin(), tensor.shape().end()}});
  }
  TROUPE_ASSIGN_OR_RETURN(file.writer_,
                          SafetensorsWriter::Create(path, std::move(entries), metadata));
  return file;
}

absl::Status TensorFile::Write(Rank& rank, const StateView& state) {
  Transport& host = *rank.host;
  Stream& device = *rank.streams[proto::Actor::COMPUTE];
  HostStream on_host;
  // A failure to copy or write is kept for the end, so that no rank is left waiting.
  absl::Status status = device.Bind();
  std::vector<std::byte> own;
  std::vector<std::byte> received;
  for (const proto::StoredTensor& tensor : *tensors_) {
    own.resize(tensor.first_replica() ? BytesOf(tensor.shard()) : 0);
    if (!own.empty()) {
      status.Update(device.Copy(own.data(), state.AddressOf(tensor), std::ssize(own)));
      status.Update(device.Synchronize());
    }
    // The leading byte tells a scalar at offset 0, which has no other content, from no shard.
    TROUPE_ASSIGN_OR_RETURN(
        const std::vector<std::string> shards,
        GatherStrings(host, own.empty() ? "" : "+" + tensor.shard().SerializeAsString()));
    if (host.rank() != 0 && !own.empty()) {
      const Transport::Message message{0, own.data(), std::ssize(own)};
      TROUPE_RETURN_IF_ERROR(host.Exchange({&message, 1}, {}, on_host));
    }
    for (int sender = 0; sender < shards.size(); ++sender) {
      proto::StoredShard shard;
      if (shards[sender].empty() || !shard.ParseFromString(shards[sender].substr(1))) continue;
      if (sender != 0) {
        received.resize(BytesOf(shard));
        const Transport::Message message{sender, received.data(), std::ssize(received)};
        TROUPE_RETURN_IF_ERROR(host.Exchange({}, {&message, 1}, on_host));
      }
      if (!status.ok()) continue;
      status =
          writer_->Write(tensor.name(0), RegionOf(shard), (sender == 0 ? own : received).data());
    }
  }
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, status));
  return AgreeOn(host, writer_ != nullptr ? writer_->Commit() : absl::OkStatus());
}

}  // namespace troupe
