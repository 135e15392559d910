// The part of the CUDA runtime that Troupe calls.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "tests/emulator/device_code.h"
#include "tests/emulator/machine.h"
#include "tests/emulator/violation.h"

namespace troupe::emulator {
namespace {

// A point in a stream's work.
struct Mark {
  std::atomic<bool> reached = false;
  std::chrono::steady_clock::time_point time;
};

std::shared_ptr<Mark> AddMark(cudaStream_t stream) {
  const auto mark = std::make_shared<Mark>();
  Machine::Get().Enqueue(stream, [mark] {
    mark->time = std::chrono::steady_clock::now();
    mark->reached = true;
    return true;
  });
  return mark;
}

cudaError_t Await(const std::shared_ptr<Mark>& mark) {
  if (mark != nullptr) Machine::Get().scheduler().Await([&] { return mark->reached.load(); });
  return cudaSuccess;
}

void ForbidInCapture(cudaStream_t stream, std::string_view what) {
  if (stream != nullptr && stream->capture) Violation(what, " while the stream captures a graph");
}

struct LoadedKernels {
  static LoadedKernels& Get() {
    static auto* const kernels = new LoadedKernels;
    return *kernels;
  }

  std::mutex mutex;
  std::map<std::pair<int, const void*>, KernelBinder> by_gpu;
};

// CUDA_VISIBLE_DEVICES only says how many there are.
int VisibleGpus() {
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  if (listed == nullptr) return kGpus;
  const std::string_view list = listed;
  if (list.empty() || list.starts_with('-')) return 0;
  return std::min(kGpus, static_cast<int>(std::ranges::count(list, ',')) + 1);
}

int64_t FreeBytes() {
  Machine& machine = Machine::Get();
  return machine.settings().memory_bytes - machine.memory().UsedBytes(Machine::CurrentGpu());
}

cudaError_t Allocate(void** data, size_t bytes, int owner) {
  *data = Machine::Get().memory().Allocate(bytes, owner);
  return *data == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

// Like the real one, it waits for the whole GPU.
cudaError_t Free(void* data) {
  cudaDeviceSynchronize();
  Machine::Get().memory().Free(data);
  return cudaSuccess;
}

}  // namespace

void LoadKernel(const void* function, const KernelBinder& binder) {
  LoadedKernels& kernels = LoadedKernels::Get();
  const std::scoped_lock lock(kernels.mutex);
  kernels.by_gpu.try_emplace({Machine::CurrentGpu(), function}, binder);
}

}  // namespace troupe::emulator

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

struct CUevent_st {
  int gpu = 0;
  bool times = false;
  std::atomic<std::shared_ptr<troupe::emulator::Mark>> last;  // Null until it is recorded.
};
struct CUgraph_st {
  std::vector<troupe::emulator::Work> nodes;
};
struct CUgraphExec_st {
  std::shared_ptr<const std::vector<troupe::emulator::Work>> nodes;
};

namespace troupe::emulator {
extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorInvalidDevice) return "invalid device ordinal";
  return error == cudaErrorNoDevice ? "no CUDA-capable device is detected" : "an emulated error";
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = VisibleGpus();
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = Machine::CurrentGpu();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  if (gpu != Machine::CurrentGpu() && (gpu < 0 || gpu >= VisibleGpus())) {
    return cudaErrorInvalidDevice;
  }
  Machine::CurrentGpu() = gpu;
  return cudaSuccess;
}

// The numbers are an H100's.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  if (gpu < 0 || gpu >= VisibleGpus()) return cudaErrorInvalidDevice;
  *properties = {.name = "emulated"};
  properties->uuid.bytes[0] = static_cast<char>(gpu);
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->totalGlobalMem = Machine::Get().settings().memory_bytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Machine::Get().scheduler().AwaitGpu(Machine::CurrentGpu());
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  if (peer == Machine::CurrentGpu()) return cudaErrorInvalidDevice;
  return Machine::Get().EnablePeerAccess(Machine::CurrentGpu(), peer)
             ? cudaSuccess
             : cudaErrorPeerAccessAlreadyEnabled;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = std::max<int64_t>(0, FreeBytes());
  *total = Machine::Get().settings().memory_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (std::cmp_greater(bytes, FreeBytes())) return cudaErrorMemoryAllocation;
  return Allocate(data, bytes, Machine::CurrentGpu());
}
cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  return Allocate(data, bytes, Memory::kPinned);
}
cudaError_t cudaFree(void* data) { return Free(data); }
cudaError_t cudaFreeHost(void* data) { return Free(data); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  const std::optional<int> owner = Machine::Get().memory().OwnerOf(data, 0);
  *attributes = {.type = !owner                      ? cudaMemoryTypeUnregistered
                         : *owner == Memory::kPinned ? cudaMemoryTypeHost
                                                     : cudaMemoryTypeDevice,
                 .device = owner.value_or(cudaInvalidDeviceId)};
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  Machine::Get().Enqueue(stream, [=, gpu = Machine::CurrentGpu()] {
    Machine::Get().memory().CheckOnGpu("the memory to clear", data, bytes, gpu, 1);
    Fill(data, value, bytes);
    return true;
  });
  return cudaSuccess;
}

// A copy of pageable memory "might be synchronous", so nothing may count on it, and here it is not.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const Memory& memory = Machine::Get().memory();
  const bool pageable_to = !memory.OwnerOf(to, bytes);
  const bool pageable_from = !memory.OwnerOf(from, bytes);
  if (pageable_to || pageable_from) ForbidInCapture(stream, "a copy of pageable memory");
  const auto [low, high] = std::minmax<const void*>({to, from});
  if (static_cast<const std::byte*>(low) + bytes > high) Violation("a copy overlaps itself");
  const auto copy = [=] {
    std::memcpy(to, from, bytes);
    return true;
  };
  Machine::Get().Enqueue(stream, copy, /*copies=*/true);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  *stream = new CUstream_st{std::make_shared<Queue>(Machine::CurrentGpu())};
  return cudaSuccess;
}

// Its queued work goes on.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ForbidInCapture(stream, "the host waits");
  return Await(AddMark(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  ForbidInCapture(stream, "a wait for an event from outside");
  if (const std::shared_ptr<Mark> mark = event->last) {
    Machine::Get().Enqueue(stream, [mark] { return mark->reached.load(); });
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{Machine::CurrentGpu(), (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ForbidInCapture(stream, "an event for use outside is recorded");
  event->last = AddMark(stream);
  if (event->gpu != stream->queue->gpu) Violation("an event is recorded on another GPU's stream");
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return Await(event->last); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const std::shared_ptr<Mark> from = start->last;
  const std::shared_ptr<Mark> to = end->last;
  if (!start->times || !end->times || !from || !to) return cudaErrorInvalidResourceHandle;
  if (!from->reached || !to->reached) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(to->time - from->time).count();
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0) return cudaErrorInvalidConfiguration;
  if (grid.y * grid.z * block.y * block.z != 1 || block.x > kMostBlockThreads ||
      block.x % kWarpSize != 0 || shared_bytes != 0) {
    Violation(
        "only lines of blocks, of up to 8 whole warps and with static shared memory, are emulated");
  }
  LoadedKernels& kernels = LoadedKernels::Get();
  const std::scoped_lock lock(kernels.mutex);
  const auto loaded = kernels.by_gpu.find({Machine::CurrentGpu(), function});
  if (loaded == kernels.by_gpu.end()) {
    Violation("a kernel is launched before it is loaded, which can deadlock with a collective");
  }
  Machine::Get().Launch(stream, [=, kernel = loaded->second(arguments)] {
    RunGrid(kernel, grid.x, static_cast<int>(block.x), Machine::Get().settings());
  });
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  ForbidInCapture(stream, "a capture begins");
  stream->capture.emplace();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!stream->capture) return cudaErrorIllegalState;
  *graph = new CUgraph_st{*std::exchange(stream->capture, std::nullopt)};
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* loaded, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *loaded = new CUgraphExec_st{std::make_shared<std::vector<Work>>(graph->nodes)};
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t loaded) {
  delete loaded;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t loaded, cudaStream_t stream) {
  ForbidInCapture(stream, "a graph is launched");
  // Node by node, so that other streams' work can come between them.
  for (const Work& node : *loaded->nodes) {
    Machine::Get().Enqueue(stream, [&node, owner = loaded->nodes] { return node(); });
  }
  return cudaSuccess;
}

}  // extern "C"
}  // namespace troupe::emulator

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
