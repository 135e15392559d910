// Collects one rank's buffers and instructions, in order, before they are cut into actors.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "job/graph/graph.h"
#include "job/plan/plan.pb.h"

namespace troupe {

// A rank's part of a logical tensor.
struct Part {
  TensorType logical;
  Region region;
  int index = 0;  // In the plan's list.
};

// A part, and where it is.
struct Shard {
  int buffer = 0;
  int64_t offset = 0;
  const Part* part = nullptr;  // The emitter keeps it.

  const Region& region() const { return part->region; }
  DType dtype() const { return part->logical.dtype; }
  int64_t elements() const { return ElementCount(region().shape); }
  int64_t bytes() const { return elements() * SizeOf(dtype()); }
  void WriteTo(proto::Operand& operand) const;
  void WriteTo(proto::StoredShard& stored) const;
};

struct Task {
  proto::Instruction instruction;
  proto::Actor::Stream stream = proto::Actor::COMPUTE;
  // Of the node that it is for, which may be gone by the time that actors are built.
  int position = 0;
  int phase = 0;
  Role role = Role::kForward;
  bool per_micro_batch = false;
};

class Emitter {
 public:
  Emitter(const Graph& graph, proto::Plan& plan) : graph_(graph), plan_(plan) {}

  // For a block of the current node's loop. `number` tells its blocks apart.
  Emitter ForBlock(const Graph& block, int number) const;

  proto::Plan& plan() const { return plan_; }
  const Graph& graph() const { return graph_; }
  int rank() const { return plan_.rank(); }
  std::deque<Task>& tasks() { return tasks_; }

  // What follows is for this node. All ranks begin the same nodes in the same order, so that they
  // number their collectives alike.
  void Begin(const Node& node) {
    node_ = &node;
    ++position_;
  }
  // What follows is for a node that was begun earlier.
  void ReturnTo(const Node& node) { node_ = &node; }
  const Node& node() const { return *node_; }

  // Each adds the part to the plan if it is new. The second is this rank's part of a value.
  const Part* PartOf(const TensorType& logical, const Region& region);
  const Part* PartOf(const Value& value);

  int NewBuffer(const std::string& name, int64_t bytes, bool per_micro_batch,
                proto::PlannedBuffer::Space space = proto::PlannedBuffer::TRANSIENT);
  // A buffer for a part of a value, which by default is this rank's.
  Shard NewShard(const Value& value,
                 proto::PlannedBuffer::Space space = proto::PlannedBuffer::TRANSIENT);
  Shard NewShard(const Value& value, const Part* part,
                 proto::PlannedBuffer::Space space = proto::PlannedBuffer::TRANSIENT);

  proto::Instruction& Add(std::span<const Shard> inputs, std::span<const Shard> outputs,
                          proto::Actor::Stream stream = proto::Actor::COMPUTE);
  proto::KernelCall& AddKernel(const Op& op, std::span<const Shard> inputs,
                               std::span<const Shard> outputs);
  proto::Copy& AddCopy(const Shard& from, const Shard& to,
                       proto::Actor::Stream stream = proto::Actor::COMPUTE);
  // `step` numbers the collectives of one node.
  proto::Collective& AddCollective(proto::Collective::Kind kind, int step,
                                   std::span<const Shard> inputs, std::span<const Shard> outputs);
  int GroupIndex(const std::vector<int>& ranks);
  // For the tasks from this one on. Packing goes with its collective, so that the compute stream
  // waits only where it needs the result.
  void GiveToCollectiveStream(size_t first_task);

 private:
  // The keys are the bytes of what a part was asked for by.
  struct Parts {
    std::unordered_map<std::string, Part> by_region;
    std::unordered_map<std::string, const Part*> by_layout;
    std::string key;  // Kept for its memory.
  };

  uint64_t IdOf(int step) const;
  proto::Actor::Stream CollectiveStream() const;

  const Graph& graph_;
  proto::Plan& plan_;
  std::shared_ptr<Parts> parts_ = std::make_shared<Parts>();  // Shared with the blocks of loops.
  const Node* node_ = nullptr;
  int position_ = -1;
  uint64_t first_id_ = 0;
  bool in_micro_batch_ = false;  // All of a loop is, if its node is.
  std::deque<Task> tasks_;
};

}  // namespace troupe
