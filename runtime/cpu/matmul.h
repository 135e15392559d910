#pragma once

#include "runtime/cpu/onednn.h"
#include "runtime/device/kernel.h"
#include "runtime/kernels/float_pointer.h"
#include "runtime/kernels/matmul_plan.h"

namespace troupe {

// The kernel for `matmul`, for a team of `threads`.
KernelOrError NewMatmul(const KernelSpec& spec, const onednn::Handle<dnnl_engine>& engine,
                        int threads);

// For a product with an empty operand: it fills the result with zeros.
std::unique_ptr<Kernel> NewEmptyProduct(const Operand& result);

// A Gemm of BF16 factors in float32 arithmetic, for processors that cannot multiply BF16.
absl::Status MultiplyWidened(const Gemm& gemm, FloatPointer a, FloatPointer b, FloatPointer y,
                             bool accumulate, std::span<std::byte> workspace);

}  // namespace troupe
