// Token ids and labels, and the check that they are in range.
#pragma once

#include <cstdint>
#include <optional>

#include "runtime/cuda/launch.h"
#include "runtime/device/kernel.h"

namespace troupe::cuda {

// I32 or I64 values. The branch is the same for all threads, and halves the number of kernels.
struct Ids {
  const void* data;
  DType dtype;

  __device__ int64_t operator[](int64_t i) const {
    return dtype == DType::kI64 ? static_cast<const int64_t*>(data)[i]
                                : static_cast<const int32_t*>(data)[i];
  }
};

// Consecutive ids, such as those of a shard.
struct IdRange {
  int64_t first;
  int64_t count;

  static IdRange Of(std::optional<int64_t> id) { return {id.value_or(0), id.has_value() ? 1 : 0}; }

  __device__ bool Holds(int64_t id) const { return id >= first && id < first + count; }
};

// Records the first id outside [0, limit), other than `ignored`, in the launch's Fault. It is a
// launch of its own so that the same id is reported on every run.
class IdCheck {
 public:
  // The ids are the kernel's input number `input`.
  IdCheck(const KernelSpec& spec, size_t input, int64_t limit,
          std::optional<int64_t> ignored = std::nullopt);
  absl::Status Run(const Launch& launch) const;

 private:
  GpuFunction<Ids, int64_t, IdRange, IdRange, int64_t, Fault*> function_;
  size_t input_;
  DType dtype_;
  int64_t count_;
  IdRange valid_;
  IdRange ignored_;
  int64_t kernel_;
};

}  // namespace troupe::cuda
