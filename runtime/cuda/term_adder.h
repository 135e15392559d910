#pragma once

#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "base/status.h"
#include "base/stream.h"
#include "runtime/cuda/launch.h"

namespace troupe::cuda {

// Stream::Sum on the GPU that is current when this is made.
class TermAdder {
 public:
  struct Terms;

  TermAdder();

  absl::Status Add(Stream& stream, void* total, std::span<const void* const> terms, int64_t count,
                   DType dtype) const;

 private:
  using Function = GpuFunction<Terms, int64_t, void*>;

  Function add_f32_;
  Function add_bf16_;
  Function add_i32_;
  Function add_i64_;
};

}  // namespace troupe::cuda
