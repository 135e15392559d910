#include "job/lower/memory.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "job/lower/lifetimes.h"

namespace troupe {
namespace {

using Planned = proto::PlannedBuffer;

// Hands out offsets as an allocator would, with no memory behind them: best fit, and growth at the
// end when no gap fits.
class Packer {
 public:
  int64_t size() const { return size_; }

  int64_t Take(int64_t bytes) {
    if (const auto fit = by_size_.lower_bound({bytes, 0}); fit != by_size_.end()) {
      const auto [gap_bytes, offset] = *fit;
      Remove(offset);
      if (gap_bytes > bytes) Insert(offset + bytes, gap_bytes - bytes);
      return offset;
    }
    int64_t offset = size_;
    if (!gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == size_) {
      offset = gaps_.rbegin()->first;
      Remove(offset);
    }
    size_ = offset + bytes;
    return offset;
  }

  void Release(int64_t offset, int64_t bytes) {
    if (gaps_.contains(offset + bytes)) bytes += Remove(offset + bytes);
    if (const auto after = gaps_.lower_bound(offset); after != gaps_.begin()) {
      const auto [before, before_bytes] = *std::prev(after);
      if (before + before_bytes == offset) {
        offset = before;
        bytes += Remove(before);
      }
    }
    Insert(offset, bytes);
  }

 private:
  void Insert(int64_t offset, int64_t bytes) {
    gaps_.emplace(offset, bytes);
    by_size_.emplace(bytes, offset);
  }

  int64_t Remove(int64_t offset) {
    const int64_t bytes = gaps_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  int64_t size_ = 0;
  std::map<int64_t, int64_t> gaps_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

int64_t TotalBytes(const Planned& buffer) { return buffer.bytes() * buffer.slots(); }

void PackTransients(proto::Plan& plan) {
  const std::vector<Lifetime> lifetimes = LifetimesOf(plan);
  // At one instruction, buffers are taken before any is released, the longest-lived first.
  std::vector<std::tuple<int, bool, int, int>> events;
  for (int index = 0; index < plan.buffer_size(); ++index) {
    const Planned& buffer = plan.buffer(index);
    if (buffer.space() != Planned::TRANSIENT || buffer.bytes() == 0) continue;
    events.emplace_back(lifetimes[index].first, false, -lifetimes[index].last, index);
    events.emplace_back(lifetimes[index].last, true, 0, index);
  }
  std::ranges::sort(events);

  Packer packer;
  int64_t live = 0;
  int64_t live_gradients = 0;
  int64_t most_live = 0;
  for (const auto& [position, releases, tie, index] : events) {
    Planned& buffer = *plan.mutable_buffer(index);
    const int64_t bytes = TotalBytes(buffer);
    if (releases) {
      packer.Release(buffer.offset(), bytes);
    } else {
      buffer.set_offset(packer.Take(bytes));
    }
    live += releases ? -bytes : bytes;
    if (buffer.use() == Planned::GRADIENT) live_gradients += releases ? -bytes : bytes;
    if (live > most_live) {
      most_live = live;
      plan.mutable_memory()->set_gradient_bytes(live_gradients);
    }
  }
  plan.mutable_memory()->set_transient_bytes(packer.size());
}

}  // namespace

void PlanMemory(int64_t workspace_bytes, proto::Plan& plan) {
  PackTransients(plan);
  proto::Memory& memory = *plan.mutable_memory();
  memory.set_workspace_bytes(workspace_bytes);
  for (Planned& buffer : *plan.mutable_buffer()) {
    const int64_t bytes = TotalBytes(buffer);
    if (buffer.space() == Planned::HOST) {
      buffer.set_offset(memory.host_bytes());
      memory.set_host_bytes(memory.host_bytes() + bytes);
    } else if (buffer.space() == Planned::STATE) {
      buffer.set_offset(memory.state_bytes());
      memory.set_state_bytes(memory.state_bytes() + bytes);
      if (buffer.use() == Planned::VARIABLE)
        memory.set_variable_bytes(memory.variable_bytes() + bytes);
      if (buffer.use() == Planned::OPTIMIZER) {
        memory.set_optimizer_bytes(memory.optimizer_bytes() + bytes);
      }
    }
  }
  memory.set_activation_bytes(memory.state_bytes() + memory.transient_bytes() -
                              memory.variable_bytes() - memory.optimizer_bytes() -
                              memory.gradient_bytes());
}

}  // namespace troupe
