#include "runtime/script/transfer.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>
#include <vector>

#include "comm/host_collectives.h"
#include "job/plan/plan.h"

namespace troupe {
namespace {

// Whole rows of a shard lie together in it.
struct Rows {
  Region region;
  std::byte* address = nullptr;
  int64_t bytes = 0;

  Rows(const StateView& state, const proto::StoredTensor& tensor, const Region& box) {
    if (!tensor.has_shard()) return;
    const Region shard = RegionOf(tensor.shard());
    region = Intersect(shard, box);
    bytes = ElementCount(region.shape) * SizeOf(static_cast<DType>(tensor.dtype()));
    if (bytes == 0) return;
    address = state.AddressOf(tensor);
    if (!region.shape.empty())
      address += (region.start[0] - shard.start[0]) * (bytes / region.shape[0]);
  }
};

absl::Status Copy(Rank& rank, void* to, const void* from, int64_t bytes) {
  Stream& stream = *rank.streams[proto::Actor::COMPUTE];
  TROUPE_RETURN_IF_ERROR(stream.Bind());
  TROUPE_RETURN_IF_ERROR(stream.Copy(to, from, bytes));
  return stream.Synchronize();
}

}  // namespace

Region BoxOf(const proto::ScriptTensor& tensor) {
  Region box{{tensor.start().begin(), tensor.start().end()},
             {tensor.shape().begin(), tensor.shape().end()}};
  box.start.resize(box.shape.size());
  return box;
}

absl::Status Payload::ReadBytes(int64_t offset, int64_t count, void* out) const {
  if (file_ < 0) {
    if (offset < 0 || offset + count > std::ssize(bytes_)) return Refusal("a request is too short");
    std::memcpy(out, bytes_.data() + offset, count);
    return absl::OkStatus();
  }
  for (int64_t done = 0; done < count;) {
    const ssize_t read = pread(file_, static_cast<char*>(out) + done, count - done, offset + done);
    if (read <= 0)
      return absl::ErrnoToStatus(read < 0 ? errno : EIO, "reading the script's memory");
    done += read;
  }
  return absl::OkStatus();
}

absl::Status Payload::Read(const proto::ScriptTensor& sent, const Region& region, void* out) const {
  const Region box = BoxOf(sent);
  const int64_t size = SizeOf(static_cast<DType>(sent.dtype()));
  Region within = region;
  for (size_t axis = 0; axis < box.start.size(); ++axis) within.start[axis] -= box.start[axis];
  absl::Status status;
  auto* next = static_cast<std::byte*>(out);
  ForEachRun(box.shape, within, [&](int64_t first, int64_t count) {
    if (status.ok()) status = ReadBytes(sent.offset() + first * size, count * size, next);
    next += count * size;
  });
  return status;
}

ScriptMemory::~ScriptMemory() {
  for (const auto& [path, file] : files_) close(file);
}

absl::StatusOr<Payload> ScriptMemory::Open(Transport& host, const ScriptMessage& message) {
  const std::string& path = message.request.memory();
  if (path.empty()) return Payload(message.bytes(), -1);
  if (!files_.contains(path)) {
    // On another host the path may name anything, such as a pipe that would never open.
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    const absl::Status opened = AgreeOn(
        host, file >= 0 ? absl::OkStatus() : absl::ErrnoToStatus(errno, "the script's memory"));
    if (!opened.ok() && file >= 0) close(file);
    TROUPE_RETURN_IF_ERROR(opened);
    files_[path] = file;
  }
  return Payload({}, files_.at(path));
}

absl::Status WriteRows(Rank& rank, const StateView& state, const proto::StoredTensor& variable,
                       const proto::ScriptTensor& sent, const Payload& payload) {
  if (sent.dtype() != variable.dtype() || sent.shape_size() != variable.shape_size())
    return Refusal("'", sent.name(), "' is not of its variable's type");
  const Rows rows(state, variable, BoxOf(sent));
  if (rows.bytes == 0) return absl::OkStatus();
  std::vector<std::byte> values(rows.bytes);
  TROUPE_RETURN_IF_ERROR(payload.Read(sent, rows.region, values.data()));
  return Copy(rank, rows.address, values.data(), rows.bytes);
}

void ShardCollector::Add(const StateView& state, const proto::StoredTensor& tensor,
                         const std::string& name, const Region& box) {
  const Rows rows(state, tensor, box);
  if (!tensor.first_replica() || rows.bytes == 0) return;
  // The script views the bytes in place, so each shard is aligned for any dtype.
  const int64_t offset = std::ssize(bytes_);
  bytes_.resize(offset + RoundUp(rows.bytes, sizeof(int64_t)));
  status_.Update(Copy(rank_, &bytes_[offset], rows.address, rows.bytes));
  proto::ScriptTensor& shard = *own_.add_tensor();
  shard.set_name(name);
  shard.set_dtype(tensor.dtype());
  shard.mutable_shape()->Assign(rows.region.shape.begin(), rows.region.shape.end());
  shard.mutable_start()->Assign(rows.region.start.begin(), rows.region.start.end());
  shard.set_offset(offset);
}

absl::StatusOr<std::string> ShardCollector::Gather(proto::ScriptReply& reply) && {
  TROUPE_RETURN_IF_ERROR(AgreeOn(*rank_.host, status_));
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> lists,
                          GatherStrings(*rank_.host, own_.SerializeAsString()));
  const bool leads = rank_.index() == 0;
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> others,
                          GatherStrings(*rank_.host, leads ? std::string_view() : bytes_));
  for (size_t sender = 0; sender < lists.size(); ++sender) {
    proto::ScriptReply theirs;
    if (!theirs.ParseFromString(lists[sender]))
      return absl::InternalError("a damaged list of shards");
    for (proto::ScriptTensor& shard : *theirs.mutable_tensor()) {
      if (sender > 0) shard.set_offset(shard.offset() + std::ssize(bytes_));
      *reply.add_tensor() = std::move(shard);
    }
    bytes_ += others[sender];
  }
  return std::move(bytes_);
}

}  // namespace troupe
