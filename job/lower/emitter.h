// Collects one rank's buffers and instructions, in order, before they are cut into actors.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "job/graph/graph.h"
#include "job/plan/plan.pb.h"

namespace troupe {

// A rank's part of a logical tensor, and where it is.
struct Shard {
  int buffer = 0;
  int64_t offset = 0;
  TensorType logical;
  Region region;

  int64_t elements() const { return ElementCount(region.shape); }
  int64_t bytes() const { return elements() * SizeOf(logical.dtype); }
  void WriteTo(proto::Operand& operand) const;
};

struct Task {
  proto::Instruction instruction;
  proto::Actor::Stream stream = proto::Actor::COMPUTE;
  const Node* node = nullptr;
};

class Emitter {
 public:
  Emitter(const Graph& graph, proto::Plan& plan) : graph_(graph), plan_(plan) {}

  // For a block of the current node's loop. `number` tells its blocks apart.
  Emitter ForBlock(const Graph& block, int number) const;

  proto::Plan& plan() const { return plan_; }
  const Graph& graph() const { return graph_; }
  int rank() const { return plan_.rank(); }
  std::vector<Task>& tasks() { return tasks_; }

  // What follows is for this node of the graph.
  void Begin(const Node& node) { node_ = &node; }
  const Node& node() const { return *node_; }

  int NewBuffer(const std::string& name, int64_t bytes, bool per_micro_batch,
                proto::PlannedBuffer::Space space = proto::PlannedBuffer::TRANSIENT);
  // A buffer for `region` of a value.
  Shard NewShard(const Value& value, Region region,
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

 private:
  uint64_t IdOf(int step) const;

  const Graph& graph_;
  proto::Plan& plan_;
  const Node* node_ = nullptr;
  uint64_t first_id_ = 0;
  bool in_micro_batch_ = false;  // All of a loop is, if its node is.
  std::vector<Task> tasks_;
};

}  // namespace troupe
