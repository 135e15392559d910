#include "runtime/session/state_table.h"

#include <algorithm>
#include <utility>

#include "runtime/checkpoint/manifest.h"

namespace troupe {
namespace {

bool HasSameShard(const proto::StoredTensor& first, const proto::StoredTensor& second) {
  return first.dtype() == second.dtype() && std::ranges::equal(first.shape(), second.shape()) &&
         first.has_shard() == second.has_shard() &&
         std::ranges::equal(first.shard().start(), second.shard().start()) &&
         std::ranges::equal(first.shard().shape(), second.shard().shape());
}

StateTable::Place Append(const proto::PlannedBuffer& buffer, StateTable::Layout& layout) {
  const int64_t end = layout.new_bytes + buffer.bytes() * buffer.slots();
  return {nullptr, std::exchange(layout.new_bytes, end)};
}

}  // namespace

absl::StatusOr<StateTable::Layout> StateTable::LayOut(std::span<const proto::Plan> plans) const {
  Layout layout;
  for (const proto::Plan& plan : plans) {
    std::unordered_map<int, Place>& places = layout.buffers.emplace_back();
    TROUPE_RETURN_IF_ERROR(LayOutTensors(plan, layout));
    // The rest are the plan's outputs, which are its own.
    for (int index = 0; index < plan.buffer_size(); ++index) {
      if (plan.buffer(index).space() != proto::PlannedBuffer::STATE) continue;
      if (!places.contains(index)) places[index] = Append(plan.buffer(index), layout);
    }
  }
  return layout;
}

absl::Status StateTable::LayOutTensors(const proto::Plan& plan, Layout& layout) const {
  const bool is_first = tensors_.empty() && layout.new_tensors.empty();
  // Running averages are copied in every step, which takes one copy if they lie together.
  std::unordered_map<int, Place> running;
  for (const proto::StoredTensor& variable : plan.variable()) {
    if (is_first && variable.change() == proto::StoredTensor::RUNNING && variable.has_shard()) {
      running[variable.shard().buffer()] = Append(plan.buffer(variable.shard().buffer()), layout);
    }
  }
  const auto place = [&](const proto::StoredTensor& stored) {
    if (!stored.has_shard()) return Place();
    const auto found = running.find(stored.shard().buffer());
    return found != running.end() ? found->second
                                  : Append(plan.buffer(stored.shard().buffer()), layout);
  };
  int position = 0;
  return ForEachStateTensor(plan, [&](const std::string& key, const proto::StoredTensor& stored) {
    const bool is_variable = position++ < plan.variable_size();
    const auto& holder = tensors_.contains(key) ? tensors_ : layout.new_tensors;
    if (!holder.contains(key)) {
      if (is_variable && !is_first) {
        return Refusal("the plan has a variable '", stored.name(0), "', which earlier plans lack");
      }
      layout.new_tensors[key] = {stored, place(stored)};
    }
    const Tensor& known = holder.at(key);
    if (!HasSameShard(known.stored, stored)) {
      return Refusal("the plan stores '", stored.name(0),
                     "' with another dtype, shape or layout than earlier plans do");
    }
    if (stored.has_shard()) layout.buffers.back()[stored.shard().buffer()] = known.place;
    return absl::OkStatus();
  });
}

void StateTable::Add(const Layout& layout, const std::shared_ptr<std::byte>& allocation) {
  for (const auto& [key, tensor] : layout.new_tensors) {
    tensors_[key] = {tensor.stored, {allocation, tensor.place.offset}};
  }
}

}  // namespace troupe
