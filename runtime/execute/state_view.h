#pragma once

#include <cstddef>
#include <vector>

#include "job/plan/plan.pb.h"

namespace troupe {

// Says where a plan's variables, optimiser state and outputs lie in device memory. It owns neither
// the plan nor the memory, which may be a session's or that of eager tensors.
struct StateView {
  const proto::Plan* plan = nullptr;
  std::vector<std::byte*> buffers;  // By the plan's buffer. Only those of STATE buffers are read.
  bool variables_are_one_allocation = false;  // So that one copy may span several.

  // Of this rank's shard, which the tensor must have.
  std::byte* AddressOf(const proto::StoredTensor& tensor) const {
    return buffers[tensor.shard().buffer()] + tensor.shard().offset();
  }
};

}  // namespace troupe
