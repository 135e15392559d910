// How the runtime calls a kernel. job/kinds/ says what each kind computes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "base/status.h"
#include "base/stream.h"
#include "job/kinds/op.h"

namespace troupe {

// One rank's part of a tensor: dense, row-major, and possibly empty.
struct Operand {
  DType dtype = DType::kF32;
  Shape shape;
  // Where the part lies in the logical tensor, and that tensor's shape. Kernels that index or draw
  // random numbers need them to give the same answer in every layout.
  Shape start;
  Shape logical_shape;
};

// All that is known about a kernel before the run.
struct KernelSpec {
  Op op;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  int64_t id = 1;  // Positive. Names this kernel in a Fault.
  // The size of its launches' workspace. Unset: Device::workspace_bytes().
  std::optional<int64_t> workspace_bytes;
};

// A bad label or token id. A kernel cannot stop the step, because other ranks would wait for ever
// in their collectives, so it records the first such value here and treats it as ignored.
struct Fault {
  int64_t kernel = 0;  // KernelSpec::id, or 0 while there is no fault.
  int64_t value = 0;
};

// Which step and micro-batch is running. Kernels read it from the device's memory, so a CUDA graph
// that was captured once serves every step.
struct StepCounters {
  int64_t step = 0;  // From 0.
  int64_t micro_batch = 0;

  bool operator==(const StepCounters&) const = default;
};

// All that changes between runs of a kernel. Pointers are to the device's memory, and are aligned
// to their element only.
struct Launch {
  std::span<void* const> inputs;
  std::span<void* const> outputs;
  Stream* stream = nullptr;
  std::span<std::byte> workspace;  // Scratch memory. Empty off the compute stream.
  Fault* fault = nullptr;
  const StepCounters* counters = nullptr;  // Current only for an op that reads the step.

  template <typename T>
  const T* Input(size_t index) const {
    return static_cast<const T*>(inputs[index]);
  }
  template <typename T>
  T* Output(size_t index) const {
    return static_cast<T*>(outputs[index]);
  }
  // Each is null if the op lacks the operand.
  template <typename T>
  const T* Input(ops::OptionalInput input) const {
    return input ? Input<T>(input.index) : nullptr;
  }
  template <typename T>
  T* Output(ops::OptionalOutput output) const {
    return output ? Output<T>(output.index) : nullptr;
  }
};

// Prepared once for fixed shapes. Run allocates nothing and gives the same bits every time.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual absl::Status Run(const Launch& launch) = 0;
};

using KernelOrError = absl::StatusOr<std::unique_ptr<Kernel>>;

// A kernel from a function of the Launch, which captures what it prepared.
template <typename Function>
std::unique_ptr<Kernel> KernelFrom(Function function) {
  class FunctionKernel final : public Kernel {
   public:
    explicit FunctionKernel(Function function) : function_(std::move(function)) {}
    absl::Status Run(const Launch& launch) override { return function_(launch); }

   private:
    Function function_;
  };
  return std::make_unique<FunctionKernel>(std::move(function));
}

}  // namespace troupe
