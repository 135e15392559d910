// What only a mixture of experts that is split over ranks needs.
#pragma once

#include "job/kinds/op.h"

namespace troupe::ops {

// x -> y, in x's memory: a partial sum that stands in for its total. Only the rows of this rank's
// experts are right; see job/passes/own_rows.h.
inline constexpr Kind<Plain> kOwnRows("own_rows");

}  // namespace troupe::ops
