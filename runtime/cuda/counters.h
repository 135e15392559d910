#pragma once

#include "runtime/cuda/launch.h"
#include "runtime/device/kernel.h"

namespace troupe::cuda {

// Device::WriteCounters on the GPU that is current when this is made. It is a kernel and not a
// copy, because a launch takes its arguments at once, and the host runs far ahead of the stream.
class CounterWriter {
 public:
  CounterWriter();

  absl::Status Write(const StepCounters& values, StepCounters* to, Stream& stream) const {
    return store_.Start(stream, 1, values, to);
  }

 private:
  GpuFunction<StepCounters, StepCounters*> store_;
};

}  // namespace troupe::cuda
