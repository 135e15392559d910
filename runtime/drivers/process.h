#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <ostream>
#include <string>

#include "runtime/cuda/cuda_backend.h"
#include "runtime/execute/step.h"

namespace troupe {

class SharedDataset;

enum class LogLevel : uint8_t { kEvent, kDetail };

// What the ranks of one process have in common.
struct Process {
  CudaBackend* cuda = nullptr;  // Null: the ranks compute on the CPU.
  std::ostream* progress = nullptr;
  std::ostream* notices = nullptr;
  FiringHook before_firing;
  // Optional. Once it is set in any process, all ranks finish the same step, write their checkpoint
  // and their files, and return kCancelled.
  const std::atomic<bool>* stop = nullptr;
  SharedDataset* dataset = nullptr;  // For one run. Null: each rank opens the data for itself.
  // Optional: takes what an operator would want to know afterwards, from any rank's thread.
  std::function<void(int rank, LogLevel level, const std::string& line)> log;

  // Prints a notice, unless it is empty.
  void Notify(const std::string& notice) const;
};

}  // namespace troupe
