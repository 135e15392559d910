#include "runtime/cuda/cuda_timer.h"

#include <chrono>
#include <cmath>
#include <vector>

#include "runtime/cuda/cuda_status.h"

namespace troupe::cuda {
namespace {

// A few events serve any number of marks in rotation. The host waits only if it gets this far
// ahead.
constexpr size_t kEvents = 8192;

class CudaTimer final : public StreamTimer {
 public:
  CudaTimer(int ordinal, cudaStream_t stream) : ordinal_(ordinal), stream_(stream) {}
  CudaTimer(const CudaTimer&) = delete;
  CudaTimer& operator=(const CudaTimer&) = delete;
  ~CudaTimer() override {
    if (!SelectGpu(ordinal_).ok()) return;
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
  }

  absl::Status Start(int64_t most_marks) {
    TROUPE_RETURN_IF_ERROR(SelectGpu(ordinal_));
    while (events_.size() < kEvents) {
      cudaEvent_t event = nullptr;
      TROUPE_RETURN_IF_ERROR(CudaStatus(cudaEventCreate(&event), "create a timing event"));
      events_.push_back(event);
    }
    elapsed_.reserve(most_marks + 2);
    elapsed_.push_back(0);
    TROUPE_ASSIGN_OR_RETURN(host_start_, Anchor());
    return absl::OkStatus();
  }

  void Mark() override {
    if (status_.ok()) status_ = Record();
  }

  // The two anchors place the device's times on the host's clock, and correct for their drift.
  absl::StatusOr<std::vector<int64_t>> Finish() override {
    TROUPE_RETURN_IF_ERROR(status_);
    TROUPE_ASSIGN_OR_RETURN(const int64_t host_end, Anchor());
    while (elapsed_.size() < recorded_) TROUPE_RETURN_IF_ERROR(ReadOldest());
    const double rate =
        elapsed_.back() > 0 ? static_cast<double>(host_end - host_start_) / elapsed_.back() : 0;
    std::vector<int64_t> times;
    for (size_t mark = 1; mark + 1 < elapsed_.size(); ++mark) {
      times.push_back(host_start_ + std::llround(elapsed_[mark] * rate));
    }
    return times;
  }

 private:
  cudaEvent_t EventOf(size_t mark) const { return events_[mark % kEvents]; }

  absl::Status Record() {
    TROUPE_RETURN_IF_ERROR(SelectGpu(ordinal_));
    // The event to reuse is still the start of the interval that ends with the next one.
    if (recorded_ + 1 >= elapsed_.size() + kEvents) TROUPE_RETURN_IF_ERROR(ReadOldest());
    return CudaStatus(cudaEventRecord(EventOf(recorded_++), stream_), "record a timing event");
  }

  // From one mark to the next, because a float of milliseconds is too coarse for a whole run.
  absl::Status ReadOldest() {
    const size_t mark = elapsed_.size();
    float milliseconds = 0;
    TROUPE_RETURN_IF_ERROR(
        CudaStatus(cudaEventSynchronize(EventOf(mark)), "finish the work before an event"));
    TROUPE_RETURN_IF_ERROR(CudaStatus(
        cudaEventElapsedTime(&milliseconds, EventOf(mark - 1), EventOf(mark)), "time an event"));
    elapsed_.push_back(elapsed_.back() + milliseconds);
    return absl::OkStatus();
  }

  // Marks the idle stream, and returns the host's time at that mark.
  absl::StatusOr<int64_t> Anchor() {
    TROUPE_RETURN_IF_ERROR(Record());
    TROUPE_RETURN_IF_ERROR(
        CudaStatus(cudaEventSynchronize(EventOf(recorded_ - 1)), "finish a stream's work"));
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  const int ordinal_;
  cudaStream_t stream_;
  std::vector<cudaEvent_t> events_;
  size_t recorded_ = 0;
  std::vector<double> elapsed_;  // Milliseconds from the first anchor, for the marks read so far.
  int64_t host_start_ = 0;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<StreamTimer>> NewCudaTimer(int ordinal, cudaStream_t stream,
                                                          int64_t most_marks) {
  auto timer = std::make_unique<CudaTimer>(ordinal, stream);
  TROUPE_RETURN_IF_ERROR(timer->Start(most_marks));
  return timer;
}

}  // namespace troupe::cuda
