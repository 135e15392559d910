#include "runtime/execute/running_backup.h"

#include <utility>

#include "job/plan/plan.h"

namespace troupe {

absl::StatusOr<RunningBackup> RunningBackup::Create(const StateView& state, Device& device,
                                                    int64_t steps) {
  RunningBackup backup;
  backup.steps_ = steps;
  for (const proto::StoredTensor& variable : state.plan->variable()) {
    if (variable.change() != proto::StoredTensor::RUNNING || !variable.has_shard()) continue;
    // A planned buffer includes its padding, and a client's own memory may not.
    const int64_t bytes = state.variables_are_one_allocation
                              ? state.plan->buffer(variable.shard().buffer()).bytes()
                              : BytesOf(variable.shard());
    if (bytes == 0) continue;
    std::span<std::byte> range(state.AddressOf(variable), bytes);
    std::vector<std::span<std::byte>>& ranges = backup.ranges_;
    if (state.variables_are_one_allocation && !ranges.empty() &&
        ranges.back().data() + ranges.back().size() == range.data()) {
      range = {ranges.back().data(), ranges.back().size() + range.size()};
      ranges.pop_back();
    }
    ranges.push_back(range);
    backup.bytes_ += bytes;
  }
  if (backup.bytes_ == 0) return backup;
  TROUPE_ASSIGN_OR_RETURN(backup.copies_, device.Allocate(steps * backup.bytes_));
  return backup;
}

absl::Status RunningBackup::SaveBefore(int64_t step, Stream& stream) {
  if (std::exchange(saved_step_, step) == step) return absl::OkStatus();
  std::byte* copy = CopyOf(step);
  for (const std::span<std::byte> range : ranges_) {
    TROUPE_RETURN_IF_ERROR(stream.Copy(copy, range.data(), std::ssize(range)));
    copy += range.size();
  }
  return absl::OkStatus();
}

absl::Status RunningBackup::Restore(int64_t step, Stream& stream) const {
  TROUPE_RETURN_IF_ERROR(stream.Bind());
  const std::byte* copy = CopyOf(step);
  for (const std::span<std::byte> range : ranges_) {
    TROUPE_RETURN_IF_ERROR(stream.Copy(range.data(), copy, std::ssize(range)));
    copy += range.size();
  }
  return stream.Synchronize();
}

}  // namespace troupe
