#include "runtime/execute/fault_watch.h"

namespace troupe {
namespace {

constexpr int64_t kOnHost = -1;

}  // namespace

absl::StatusOr<std::unique_ptr<FaultWatch>> FaultWatch::Create(Device& device) {
  auto watch = std::make_unique<FaultWatch>();
  TROUPE_ASSIGN_OR_RETURN(watch->device_, device.Allocate(sizeof(Fault)));
  TROUPE_ASSIGN_OR_RETURN(watch->host_, device.AllocateHost(sizeof(HostCopies)));
  watch->copies().on_host.kernel = kOnHost;
  watch->copies().stop_values = {0, 1};
  return watch;
}

int64_t FaultWatch::AddKernel(const std::string& description) {
  const auto [entry, added] = ids_.try_emplace(description, std::ssize(descriptions_) + 1);
  if (added) descriptions_.push_back(description);
  return entry->second;
}

void FaultWatch::Note(int64_t step, const absl::Status& error) {
  const std::scoped_lock lock(mutex_);
  if (step >= on_host_step_) return;
  on_host_step_ = step;
  on_host_ = error;
}

absl::Status FaultWatch::Collect(int64_t step, Stream& stream) {
  if (const std::scoped_lock lock(mutex_); on_host_step_ <= step) {
    TROUPE_RETURN_IF_ERROR(stream.Copy(fault(), &copies().on_host, sizeof(Fault)));
  }
  return stream.Copy(&copies().by_step[step % 2], fault(), sizeof(Fault));
}

absl::Status FaultWatch::StatusAfter(int64_t step) {
  const Fault& seen = copies().by_step[step % 2];
  if (seen.kernel == 0) return absl::OkStatus();
  if (const std::scoped_lock lock(mutex_); seen.kernel == kOnHost) return on_host_;
  return absl::OutOfRangeError(
      absl::StrCat(descriptions_[seen.kernel - 1], ", but got ", seen.value));
}

absl::Status FaultWatch::Clear(Stream& stream) {
  {
    const std::scoped_lock lock(mutex_);
    on_host_step_ = INT64_MAX;
  }
  TROUPE_RETURN_IF_ERROR(stream.Bind());
  TROUPE_RETURN_IF_ERROR(stream.Copy(fault(), &copies().none, sizeof(Fault)));
  return stream.Synchronize();
}

}  // namespace troupe
