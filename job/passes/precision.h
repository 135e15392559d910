// Mixed precision. Every kernel computes in float32, and BF16 is only a way to store an operand, so
// this pass just chooses each tensor's dtype, within OpDefinition::precisions, and adds
// conversions.
//
// A product reads BF16. A tensor is BF16 if only products read it, or if what it is made from is,
// unless a reader needs F32. Variables' gradients and partial sums that ranks add up always do.
#pragma once

#include "job/graph/graph.h"
#include "job/job.pb.h"
#include "job/kinds/device_kind.h"

namespace troupe {

// Also gives frozen BF16 variables their dtype, in any precision.
//
// Returns false for a plain F32 job, which it leaves as it is.
bool ChoosePrecision(Graph& graph, const proto::Job& job, DeviceKind device);

}  // namespace troupe
