// Matrix products with float32 sums.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/dtype.h"

namespace troupe {

// Where a batch of matrices lies, in elements.
struct MatrixLayout {
  int64_t row_stride = 0;
  int64_t column_stride = 1;  // One of these two is 1.
  int64_t batch_stride = 0;
  DType dtype = DType::kF32;  // Or BF16.

  MatrixLayout Transposed() const { return {column_stride, row_stride, batch_stride, dtype}; }
  int64_t At(int64_t matrix, int64_t row, int64_t column) const {
    return matrix * batch_stride + row * row_stride + column * column_stride;
  }
};

// `batch` products y[m, n] = a[m, k] b[k, n], or those added to y. No size is 0.
struct ProductShape {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  MatrixLayout a;
  MatrixLayout b;
  MatrixLayout y;
  bool accumulate = false;
  int64_t batch = 1;
  // Whether to round the factors to BF16 and multiply them so, which AVX-512 needs its BF16
  // extension for.
  bool rounds = false;
};

// Of workspace, for each thread that takes part in a product.
inline constexpr int64_t kProductThreadBytes = 512 << 10;

// On the calling thread's team, or as much of it as has workspace.
void MultiplyInBlocks(const ProductShape& shape, const void* a, const void* b, void* y,
                      std::span<std::byte> workspace);

}  // namespace troupe
