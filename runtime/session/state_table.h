#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/status.h"
#include "job/plan/plan.pb.h"

namespace troupe {

// The variables and the optimiser state that a session owns, by name. Plans that name the same
// tensor get the same memory, however their buffers are numbered.
class StateTable {
 public:
  // Where a buffer lies: at `offset` in an allocation.
  struct Place {
    std::shared_ptr<std::byte> allocation;  // Null for the one that has yet to be made.
    int64_t offset = 0;
  };
  struct Tensor {
    proto::StoredTensor stored;
    Place place;
  };
  // The places of some new plans' STATE buffers. Those that the table lacks share one allocation.
  struct Layout {
    int64_t new_bytes = 0;
    std::vector<std::unordered_map<int, Place>> buffers;  // For each plan.
    std::unordered_map<std::string, Tensor> new_tensors;
  };

  // Changes nothing. It refuses a plan that stores a known tensor differently. Once the table has
  // variables it also refuses a plan with others, because nothing would give them values. Optimiser
  // state may come later, since it starts at zero.
  absl::StatusOr<Layout> LayOut(std::span<const proto::Plan> plans) const;

  // Enters the layout's new tensors, which lie in `allocation`.
  void Add(const Layout& layout, const std::shared_ptr<std::byte>& allocation);

 private:
  absl::Status LayOutTensors(const proto::Plan& plan, Layout& layout) const;

  std::unordered_map<std::string, Tensor> tensors_;
};

}  // namespace troupe
