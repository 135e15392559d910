#pragma once

#include "base/stream.h"

namespace troupe {

// Does its work at once, on the calling thread.
class HostStream : public Stream {
 public:
  absl::Status Bind() override { return absl::OkStatus(); }
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override;
  absl::Status Record(Event& /*event*/) override { return absl::OkStatus(); }
  absl::Status Wait(Event& event) override { return event.Synchronize(); }
  absl::Status Synchronize() override { return absl::OkStatus(); }
  absl::Status Copy(void* to, const void* from, int64_t bytes) override;
  absl::Status Sum(void* total, std::span<const void* const> terms, int64_t count,
                   DType dtype) override;
  void* native_handle() override { return nullptr; }
};

}  // namespace troupe
