#pragma once

#include "runtime/cpu/onednn.h"
#include "runtime/device/kernel.h"

namespace troupe {

// The kernel for `matmul`, for a team of `threads`.
KernelOrError NewMatmul(const KernelSpec& spec, const onednn::Handle<dnnl_engine>& engine,
                        int threads);

// For a product with an empty operand: it fills the result with zeros.
std::unique_ptr<Kernel> NewEmptyProduct(const Operand& result);

}  // namespace troupe
