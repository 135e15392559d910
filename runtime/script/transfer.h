// Moves tensors between a script and its ranks. Each rank touches only its own shard.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "base/shape.h"
#include "base/status.h"
#include "comm/transport.h"
#include "runtime/execute/rank.h"
#include "runtime/execute/state_view.h"
#include "runtime/script/line.h"

namespace troupe {

// The bytes of one request: in its message, or in a file in the script's memory.
class Payload {
 public:
  Payload(std::string_view bytes, int file) : bytes_(bytes), file_(file) {}

  // Writes `region` of the whole tensor densely. It must lie within the box that was sent.
  absl::Status Read(const proto::ScriptTensor& sent, const Region& region, void* out) const;
  absl::Status ReadBytes(int64_t offset, int64_t count, void* out) const;

 private:
  std::string_view bytes_;
  int file_;  // -1 for a message.
};

// The script's memory files. They stay open, so that a step that is queued outlives the script.
class ScriptMemory {
 public:
  ScriptMemory() = default;
  ScriptMemory(const ScriptMemory&) = delete;
  ScriptMemory& operator=(const ScriptMemory&) = delete;
  ~ScriptMemory();

  // Every rank calls it, and all fail together.
  absl::StatusOr<Payload> Open(Transport& host, const ScriptMessage& message);

 private:
  std::map<std::string, int> files_;
};

Region BoxOf(const proto::ScriptTensor& tensor);

// Copies what this rank's shard has of a box of whole rows.
absl::Status WriteRows(Rank& rank, const StateView& state, const proto::StoredTensor& variable,
                       const proto::ScriptTensor& sent, const Payload& payload);

// The shards that make up some tensors, for a reply.
class ShardCollector {
 public:
  explicit ShardCollector(Rank& rank) : rank_(rank) {}

  // Adds what this rank holds of a box of whole rows, unless another rank holds the same.
  void Add(const StateView& state, const proto::StoredTensor& tensor, const std::string& name,
           const Region& box);
  // Every rank calls it. Rank 0 gets all ranks' shards in the reply, and their bytes.
  absl::StatusOr<std::string> Gather(proto::ScriptReply& reply) &&;

 private:
  Rank& rank_;
  absl::Status status_;
  proto::ScriptReply own_;
  std::string bytes_;
};

}  // namespace troupe
