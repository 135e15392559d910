#include "job/lower/memory.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "base/buffer.h"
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
    const int64_t offset = EndOfUsed();
    if (offset < size_) Remove(offset);
    size_ = offset + bytes;
    return offset;
  }

  // The offset and size of a range that is free now, without taking it. It has `bytes` if so many
  // are free in one piece below `limit`, and is otherwise the largest there is.
  std::pair<int64_t, int64_t> FindRoom(int64_t bytes, int64_t limit) const {
    const auto [gap_bytes, gap] = by_size_.empty() ? std::pair(0L, 0L) : *by_size_.rbegin();
    const int64_t at_end = (limit - EndOfUsed()) / kBufferAlignment * kBufferAlignment;
    if (gap_bytes >= std::min(bytes, at_end)) return {gap, std::min(bytes, gap_bytes)};
    return {EndOfUsed(), std::min(bytes, at_end)};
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
  int64_t EndOfUsed() const {
    const bool ends_in_gap =
        !gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == size_;
    return ends_in_gap ? gaps_.rbegin()->first : size_;
  }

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

// Packs the transient buffers, and gives kernels' workspaces what is left of `limit` bytes.
// Returns whether each has all that it asked for.
bool PackTransients(int64_t limit, proto::Plan& plan) {
  const std::vector<Lifetime> lifetimes = LifetimesOf(plan);
  // At one instruction, buffers are taken before any is released, the longest-lived first. A
  // workspace is in use only there, so it lies in what is free between the two, and moves no
  // buffer.
  enum class Event : uint8_t { kTake, kWorkspace, kRelease };
  std::vector<std::tuple<int, Event, int, int>> events;
  for (int index = 0; index < plan.buffer_size(); ++index) {
    const Planned& buffer = plan.buffer(index);
    if (buffer.space() != Planned::TRANSIENT || buffer.bytes() == 0) continue;
    if (buffer.use() == Planned::WORKSPACE) {
      events.emplace_back(lifetimes[index].first, Event::kWorkspace, 0, index);
      continue;
    }
    events.emplace_back(lifetimes[index].first, Event::kTake, -lifetimes[index].last, index);
    events.emplace_back(lifetimes[index].last, Event::kRelease, 0, index);
  }
  std::ranges::sort(events);

  Packer packer;
  int64_t live = 0;
  std::map<Planned::Use, int64_t> live_by_use;
  const int64_t stored_variables = plan.memory().variable_bytes();
  int64_t most_live = 0;
  int64_t workspaces_end = 0;
  bool has_room = true;
  proto::Memory& memory = *plan.mutable_memory();
  for (const auto& [position, event, tie, index] : events) {
    Planned& buffer = *plan.mutable_buffer(index);
    if (event == Event::kWorkspace) {
      const auto [offset, room] = packer.FindRoom(buffer.bytes(), limit);
      const bool beats_shared = room > memory.workspace_bytes();
      has_room = has_room && room == buffer.bytes();
      buffer.set_offset(offset);
      buffer.set_bytes(beats_shared ? room : 0);
      if (beats_shared) workspaces_end = std::max(workspaces_end, offset + room);
      continue;
    }
    const bool releases = event == Event::kRelease;
    const int64_t bytes = TotalBytes(buffer);
    if (releases) {
      packer.Release(buffer.offset(), bytes);
    } else {
      buffer.set_offset(packer.Take(bytes));
    }
    live += releases ? -bytes : bytes;
    live_by_use[buffer.use()] += releases ? -bytes : bytes;
    if (live > most_live) {
      most_live = live;
      memory.set_gradient_bytes(live_by_use[Planned::GRADIENT]);
      memory.set_variable_bytes(stored_variables + live_by_use[Planned::VARIABLE]);
    }
  }
  memory.set_transient_bytes(std::max(packer.size(), workspaces_end));
  memory.set_own_workspace_bytes(memory.transient_bytes() - packer.size());
  return has_room;
}

}  // namespace

void PlanMemory(const Target& target, proto::Plan& plan) {
  proto::Memory& memory = *plan.mutable_memory();
  memory.set_workspace_bytes(WorkspaceBytes(target.device, target.threads));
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
  const bool has_room =
      PackTransients(target.memory_limit - memory.state_bytes() - memory.workspace_bytes(), plan);
  // A GPU's kernels say for themselves whether less workspace slows them.
  if (!has_room && target.device == DeviceKind::kCpu) {
    plan.add_notice(
        "some ops run more slowly, because the memory limit leaves them less workspace");
  }
  memory.set_activation_bytes(memory.state_bytes() + memory.transient_bytes() -
                              memory.variable_bytes() - memory.optimizer_bytes() -
                              memory.gradient_bytes() - memory.own_workspace_bytes());
}

}  // namespace troupe
