#include "job/lower/emitter.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/buffer.h"
#include "job/ops/op_definition.h"
#include "job/plan/plan.h"

namespace troupe {

namespace {

void AppendNumbers(std::string& key, std::span<const int64_t> numbers) {
  key.append(reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes());
}

void StartKey(std::string& key, const TensorType& type) {
  key.assign({static_cast<char>(type.dtype), static_cast<char>(type.shape.size())});
  AppendNumbers(key, type.shape);
}

}  // namespace

void Shard::WriteTo(proto::Operand& operand) const {
  operand.set_buffer(buffer);
  operand.set_offset(offset);
  operand.set_part(part->index);
}

void Shard::WriteTo(proto::StoredShard& stored) const {
  stored.set_buffer(buffer);
  stored.set_offset(offset);
  stored.set_dtype(static_cast<proto::DType>(dtype()));
  stored.mutable_shape()->Assign(region().shape.begin(), region().shape.end());
  stored.mutable_start()->Assign(region().start.begin(), region().start.end());
}

const Part* Emitter::PartOf(const TensorType& logical, const Region& region) {
  std::string key;
  StartKey(key, logical);
  AppendNumbers(key, region.start);
  AppendNumbers(key, region.shape);
  const auto [entry, added] = parts_->by_region.try_emplace(std::move(key));
  if (added) {
    entry->second = {logical, region, plan_.part_size()};
    proto::Part& part = *plan_.add_part();
    part.set_dtype(static_cast<proto::DType>(logical.dtype));
    part.mutable_shape()->Assign(region.shape.begin(), region.shape.end());
    part.mutable_start()->Assign(region.start.begin(), region.start.end());
    part.mutable_logical_shape()->Assign(logical.shape.begin(), logical.shape.end());
  }
  return &entry->second;
}

const Part* Emitter::PartOf(const Value& value) {
  std::string& key = parts_->key;
  StartKey(key, value.type);
  AppendNumbers(key, std::array{reinterpret_cast<int64_t>(value.layout.placement)});
  for (const Sbp& entry : value.layout.sbp) {
    AppendNumbers(key,
                  std::array<int64_t, 3>{static_cast<int64_t>(entry.kind), entry.axis, entry.unit});
  }
  const Part*& part = parts_->by_layout[key];
  if (part == nullptr) part = PartOf(value.type, ShardOf(value.type.shape, value.layout, rank()));
  return part;
}

Emitter Emitter::ForBlock(const Graph& block, int number) const {
  // Scatters the blocks' ranges of ids, so that they meet neither one another's nor the graph's.
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  Emitter emitter(block, plan_);
  emitter.parts_ = parts_;
  emitter.first_id_ = (IdOf(number) + 1) * kOdd;
  emitter.in_micro_batch_ = in_micro_batch_ || node_->per_micro_batch;
  return emitter;
}

uint64_t Emitter::IdOf(int step) const {
  return first_id_ + static_cast<uint64_t>(position_) * (kMaxMeshAxes + 1) + step;
}

int Emitter::NewBuffer(const std::string& name, int64_t bytes, bool per_micro_batch,
                       proto::PlannedBuffer::Space space) {
  proto::PlannedBuffer& buffer = *plan_.add_buffer();
  buffer.set_name(name);
  buffer.set_space(space);
  buffer.set_bytes(RoundUp(bytes, kBufferAlignment));
  buffer.set_slots(1);
  buffer.set_per_micro_batch(per_micro_batch || in_micro_batch_);
  return plan_.buffer_size() - 1;
}

Shard Emitter::NewShard(const Value& value, proto::PlannedBuffer::Space space) {
  return NewShard(value, PartOf(value), space);
}

Shard Emitter::NewShard(const Value& value, const Part* part, proto::PlannedBuffer::Space space) {
  Shard shard{.part = part};
  shard.buffer = NewBuffer(value.name, shard.bytes(), value.per_micro_batch, space);
  return shard;
}

proto::Instruction& Emitter::Add(std::span<const Shard> inputs, std::span<const Shard> outputs,
                                 proto::Actor::Stream stream) {
  Task& task = tasks_.emplace_back();
  task.stream = stream;
  task.position = position_;
  task.phase = node_->phase;
  task.role = node_->role;
  task.per_micro_batch = node_->per_micro_batch;
  task.instruction.set_name(graph_.NameOf(*node_));
  task.instruction.mutable_input()->Reserve(static_cast<int>(inputs.size()));
  for (const Shard& input : inputs) input.WriteTo(*task.instruction.add_input());
  for (const Shard& output : outputs) output.WriteTo(*task.instruction.add_output());
  return task.instruction;
}

proto::KernelCall& Emitter::AddKernel(const Op& op, std::span<const Shard> inputs,
                                      std::span<const Shard> outputs) {
  proto::KernelCall& kernel = *Add(inputs, outputs).mutable_kernel();
  WriteOp(op, kernel);
  return kernel;
}

proto::Copy& Emitter::AddCopy(const Shard& from, const Shard& to, proto::Actor::Stream stream) {
  return *Add({&from, 1}, {&to, 1}, stream).mutable_copy();
}

proto::Collective& Emitter::AddCollective(proto::Collective::Kind kind, int step,
                                          std::span<const Shard> inputs,
                                          std::span<const Shard> outputs) {
  proto::Collective& collective = *Add(inputs, outputs, CollectiveStream()).mutable_collective();
  collective.set_kind(kind);
  collective.set_id(static_cast<int64_t>(IdOf(step)));
  collective.set_cause(node_->cause);
  if (kind == proto::Collective::ALL_REDUCE || kind == proto::Collective::REDUCE_SCATTER) {
    collective.mutable_gradients()->Assign(node_->gradients.begin(), node_->gradients.end());
  }
  return collective;
}

void Emitter::GiveToCollectiveStream(size_t first_task) {
  for (size_t index = first_task; index < tasks_.size(); ++index)
    tasks_[index].stream = CollectiveStream();
}

proto::Actor::Stream Emitter::CollectiveStream() const {
  return node_->background ? proto::Actor::BACKGROUND : proto::Actor::COMMUNICATION;
}

int Emitter::GroupIndex(const std::vector<int>& ranks) {
  for (int index = 0; index < plan_.group_size(); ++index) {
    const proto::Group& known = plan_.group(index);
    if (known.background() == node_->background && std::ranges::equal(known.rank(), ranks))
      return index;
  }
  proto::Group& group = *plan_.add_group();
  group.mutable_rank()->Assign(ranks.begin(), ranks.end());
  group.set_background(node_->background);
  return plan_.group_size() - 1;
}

}  // namespace troupe
