#pragma once

#include <functional>
#include <span>

#include "base/status.h"
#include "job/graph/graph.h"
#include "job/ops.pb.h"

namespace troupe {

class Builder;

// How an op that a job can name becomes nodes of a graph. It may be only a composition of other
// kinds, whose gradients, sharding rules and kernels then serve it.
struct JobOp {
  int least_inputs = 1;
  int most_inputs = 1;
  // Checks the inputs and the message's fields, emits nodes, and returns the last one's first
  // output. Any further results are that node's further outputs.
  std::function<absl::StatusOr<ValueId>(Builder&, std::span<const ValueId>, const proto::Op&)>
      build;
  // How many results it has. Unset: one.
  int (*outputs)(const proto::Op&) = nullptr;
  bool is_view = false;  // For the reference page.
};

// Null if there is no such op.
const JobOp* FindJobOp(proto::Op::KindCase kind);

}  // namespace troupe
