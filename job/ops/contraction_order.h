// The order in which an einsum multiplies its operands, two at a time.
#pragma once

#include <utility>
#include <vector>

#include "job/ops/einsum_equation.h"

namespace troupe {

// Pairs of tensors: the operands are numbered first, and then each pair's product.
using ContractionOrder = std::vector<std::pair<int, int>>;

// The order with the fewest multiplications for up to 8 operands, and a greedy one for more. Both
// avoid products of more than kMaxAxes axes where they can.
ContractionOrder ChooseContractionOrder(const Equation& equation);

}  // namespace troupe
