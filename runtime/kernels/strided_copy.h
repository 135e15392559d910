// Lowers every kind that only moves data to one form, so that a device needs one copy kernel.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "runtime/device/kernel.h"
#include "runtime/device/random.h"
#include "runtime/kernels/kernel_table.h"
#include "runtime/kernels/strided_loop.h"

namespace troupe {

// Copies at least one element from an input to an output. Offsets and strides count elements.
struct StridedCopy {
  enum Side : uint8_t { kFrom, kTo };  // The operands of `loop`.

  struct End {
    int operand = 0;  // Its index among the launch's inputs, or outputs.
    int64_t offset = 0;
    int64_t micro_batch_stride = 0;

    // Most copies are the same in every micro-batch, and their launches need no counters.
    TROUPE_HOST_DEVICE int64_t OffsetAt(const StepCounters* counters) const {
      return micro_batch_stride == 0 ? offset : offset + counters->micro_batch * micro_batch_stride;
    }
  };

  End from;
  End to;
  int64_t element_bytes = 0;
  StridedLoop<2> loop;  // In the output's order. Only the input's strides can be 0.

  // Whether it moves one run of memory, the same in every micro-batch.
  bool is_plain() const {
    return loop.axes == 1 && loop.inner_stride(kFrom) == 1 && loop.inner_stride(kTo) == 1 &&
           from.micro_batch_stride == 0 && to.micro_batch_stride == 0;
  }
};

struct CopyPlan {
  // Bytes to clear in each output before the copies. Empty when there is nothing to clear.
  std::vector<int64_t> zeroed_bytes;
  std::vector<StridedCopy> copies;
};

// Unset for a kind that does more than move data.
std::optional<CopyPlan> PlanCopies(const KernelSpec& spec);

// Adds each kind in job/kinds/movement.h that has a kernel, given the device's copy kernel.
void AddCopyKinds(KernelTable& table, const std::function<KernelOrError(CopyPlan)>& new_kernel);

}  // namespace troupe
