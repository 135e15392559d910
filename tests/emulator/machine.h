// The emulated GPUs of a process, as the stand-ins for NVIDIA's libraries see them.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "tests/emulator/memory.h"
#include "tests/emulator/scheduler.h"
#include "tests/emulator/settings.h"

// What a cudaStream_t points to.
struct CUstream_st {  // NOLINT(readability-identifier-naming): CUDA's name.
  std::shared_ptr<troupe::emulator::Queue> queue;
  std::optional<std::vector<troupe::emulator::Work>> capture;
};

namespace troupe::emulator {

class Machine final : public Control {
 public:
  // CUDA's interface has no handle for a process, so there is one machine. It is never destroyed,
  // as its work may outlast main.
  static Machine& Get();
  // The calling thread's current GPU.
  static int& CurrentGpu();

  Settings settings() const override;
  void Configure(const Settings& settings) override;
  Counts counts() const override;
  void Count(int64_t Counts::* counter, int64_t more = 1);

  Memory& memory() { return memory_; }
  Scheduler& scheduler() { return scheduler_; }
  // False if `gpu` could already reach `peer`.
  bool EnablePeerAccess(int gpu, int peer);

  // Adds work to a stream, or to the graph that the stream is capturing. The work can touch the
  // memory of the stream's GPU and of its enabled peers; with `copies`, of all GPUs.
  void Enqueue(cudaStream_t stream, Work work, bool copies = false);
  // The same for a kernel or a library's call, which never waits. The stream's GPU must be current.
  void Launch(cudaStream_t stream, std::function<void()> kernel);

 private:
  Machine();

  Memory memory_;
  Scheduler scheduler_;
  mutable std::mutex mutex_;  // Guards the members below.
  Settings settings_;
  Counts counts_;
  std::array<GpuSet, kGpus> peers_;
};

}  // namespace troupe::emulator
