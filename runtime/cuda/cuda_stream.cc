#include "runtime/cuda/cuda_stream.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <vector>

#include "runtime/cuda/cuda_status.h"
#include "runtime/cuda/cuda_timer.h"
#include "runtime/cuda/profiled_stream.h"
#include "runtime/cuda/term_adder.h"

namespace troupe::cuda {
namespace {

class CudaEvent final : public Event {
 public:
  CudaEvent(int ordinal, cudaEvent_t event) : ordinal_(ordinal), event_(event) {}
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override {
    if (SelectGpu(ordinal_).ok()) cudaEventDestroy(event_);
  }

  absl::Status Synchronize() override {
    TROUPE_RETURN_IF_ERROR(SelectGpu(ordinal_));
    return CudaStatus(cudaEventSynchronize(event_), "finish the work before an event");
  }

  cudaEvent_t native() const { return event_; }

 private:
  int ordinal_;
  cudaEvent_t event_;
};

class CudaStream final : public Stream, public ProfiledStream {
 public:
  CudaStream(int ordinal, cudaStream_t stream)
      : ordinal_(ordinal), stream_(stream), readable_gpus_{ordinal} {}
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override {
    if (SelectGpu(ordinal_).ok()) cudaStreamDestroy(stream_);
  }

  absl::Status Bind() override { return SelectGpu(ordinal_); }

  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override {
    TROUPE_RETURN_IF_ERROR(Bind());
    // A thread that waits for one sleeps, so that more ranks than cores still work.
    constexpr unsigned kFlags = cudaEventDisableTiming | cudaEventBlockingSync;
    cudaEvent_t event = nullptr;
    TROUPE_RETURN_IF_ERROR(CudaStatus(cudaEventCreateWithFlags(&event, kFlags), "create an event"));
    return std::make_unique<CudaEvent>(ordinal_, event);
  }

  absl::Status Record(Event& event) override {
    TROUPE_RETURN_IF_ERROR(Bind());
    return CudaStatus(cudaEventRecord(static_cast<CudaEvent&>(event).native(), stream_),
                      "record an event");
  }

  absl::Status Wait(Event& event) override {
    const auto* on_gpu = dynamic_cast<CudaEvent*>(&event);
    if (on_gpu == nullptr) return event.Synchronize();
    TROUPE_RETURN_IF_ERROR(Bind());
    return CudaStatus(cudaStreamWaitEvent(stream_, on_gpu->native(), cudaEventWaitDefault),
                      "wait for an event");
  }

  absl::Status Synchronize() override {
    TROUPE_RETURN_IF_ERROR(Bind());
    return CudaStatus(cudaStreamSynchronize(stream_), "finish a stream's work");
  }

  absl::Status Copy(void* to, const void* from, int64_t bytes) override {
    if (bytes == 0 || to == from) return absl::OkStatus();
    TROUPE_RETURN_IF_ERROR(Bind());
    return CudaStatus(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy memory");
  }

  absl::Status Sum(void* total, std::span<const void* const> terms, int64_t count,
                   DType dtype) override {
    if (count == 0) return absl::OkStatus();
    TROUPE_RETURN_IF_ERROR(Bind());
    TROUPE_RETURN_IF_ERROR(Reach(total));
    for (const void* term : terms) TROUPE_RETURN_IF_ERROR(Reach(term));
    return adder_.Add(*this, total, terms, count, dtype);
  }

  void* native_handle() override { return stream_; }

  absl::StatusOr<std::unique_ptr<StreamTimer>> NewTimer(int64_t most_marks) override {
    return NewCudaTimer(ordinal_, stream_, most_marks);
  }
  void PushRange(const char* name) override { nvtxRangePushA(name); }
  void PopRange() override { nvtxRangePop(); }

 private:
  // Lets kernels use `data` when it is on another GPU, as when more threads than GPUs are ranks.
  absl::Status Reach(const void* data) {
    cudaPointerAttributes place;
    TROUPE_RETURN_IF_ERROR(CudaStatus(cudaPointerGetAttributes(&place, data), "locate memory"));
    if (place.type != cudaMemoryTypeDevice ||
        std::ranges::count(readable_gpus_, place.device) > 0) {
      return absl::OkStatus();
    }
    const cudaError_t error = cudaDeviceEnablePeerAccess(place.device, 0);
    if (error != cudaErrorPeerAccessAlreadyEnabled) {
      TROUPE_RETURN_IF_ERROR(CudaStatus(error, "read another GPU's memory (try mpirun)"));
    }
    readable_gpus_.push_back(place.device);
    return absl::OkStatus();
  }

  int ordinal_;
  cudaStream_t stream_;
  std::vector<int> readable_gpus_;
  TermAdder adder_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> NewCudaStream(int ordinal, Device::StreamRole role) {
  TROUPE_RETURN_IF_ERROR(SelectGpu(ordinal));
  int lowest = 0;
  int highest = 0;
  TROUPE_RETURN_IF_ERROR(
      CudaStatus(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "list stream priorities"));
  const int priority = role == Device::StreamRole::kTransfer ? highest : lowest;
  cudaStream_t stream = nullptr;
  TROUPE_RETURN_IF_ERROR(CudaStatus(
      cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "create a stream"));
  return std::make_unique<CudaStream>(ordinal, stream);
}

}  // namespace troupe::cuda
