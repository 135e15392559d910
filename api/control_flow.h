// Loops whose length depends on the values of tensors. A plain C++ loop serves for a fixed length.
#pragma once

#include <cstdint>
#include <functional>

#include "api/tensor.h"

namespace troupe::api {

using LoopCondition = std::function<Tensor(const Tensors& state)>;
using LoopBody = std::function<Tensors(const Tensors& state)>;

// Replaces `state` by body(state) while condition(state) holds, and gives the last state. The
// condition gives one BOOL element, and the body keeps each state's dtype and shape. Both may read
// other tensors, and gradients flow to those too. Going past `max_iterations` is an error.
//
// Eager code calls both functions in each iteration. A graph's build calls each of them once, and
// records one op. After a failure, every tensor of the result holds the error.
Tensors while_loop(const LoopCondition& condition, const LoopBody& body, const Tensors& state,
                   int64_t max_iterations);

}  // namespace troupe::api
