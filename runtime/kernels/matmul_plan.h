// Lowers `matmul`, with its broadcast and summed leading axes, to few calls of a batched GEMM.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "runtime/device/kernel.h"
#include "runtime/kernels/kernel_table.h"

namespace troupe {

// `batch` products y[m, n] = a[m, k] b[k, n] of dense row-major matrices. A transposed a is stored
// as [k, m], and a transposed b as [n, k].
struct Gemm {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool transpose_a = false;
  bool transpose_b = false;
  int64_t batch = 1;
  // Elements from one matrix of the batch to the next. An input's may be 0, and all are 0 when
  // `batch` is 1.
  int64_t a_stride = 0;
  int64_t b_stride = 0;
  int64_t y_stride = 0;
  DType factor_dtype = DType::kF32;  // Of a and b.
  DType result_dtype = DType::kF32;

  std::strong_ordering operator<=>(const Gemm&) const = default;
};

struct GemmCall {
  int64_t a_offset = 0;  // In elements.
  int64_t b_offset = 0;
  int64_t y_offset = 0;
  bool accumulate = false;  // Adds to what an earlier call wrote: beta is 1.
};

struct MatmulPlan {
  Gemm gemm;
  // To be made in order. When an operand is empty there are none, and y is filled with zeros.
  std::vector<GemmCall> calls;
};

// All three operands have at least two axes.
MatmulPlan PlanMatmul(const KernelSpec& spec);

// The `matmul` that computes a `contract` on the same memory: each group of axes becomes one axis.
KernelSpec ContractAsMatmul(const KernelSpec& spec);

// Adds `matmul` and `contract`. The factors have one dtype, and only BF16 factors give BF16.
void AddProductKinds(KernelTable& table, const KernelTable::Factory& matmul);

}  // namespace troupe
