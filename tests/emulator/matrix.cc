#include "tests/emulator/matrix.h"

#include <cuda_bf16.h>
#include <dnnl.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "tests/emulator/machine.h"
#include "tests/emulator/violation.h"

// <omp.h> is private to GCC, so clang-tidy cannot read it.
extern "C" void omp_set_num_threads(int count);  // NOLINT(readability-identifier-naming)

namespace troupe::emulator {

float Elements::Load(int64_t index) const {
  if (!is_bf16) return static_cast<const float*>(data)[index];
  return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[index]} << 16U);
}

void Elements::Store(int64_t index, float value) const {
  if (is_bf16) {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

Matrix MatrixView::Load() const {
  Matrix matrix(rows, columns);
  matrix.ForEach([&](int64_t row, int64_t column, float& value) {
    value = elements.Load(offset + row * row_stride + column);
  });
  return matrix;
}

void MatrixView::Store(const Matrix& matrix) const {
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t column = 0; column < matrix.columns; ++column)
      elements.Store(offset + row * row_stride + column,
                     matrix.values[row * matrix.columns + column]);
  }
}

void AddProduct(Factor a, Factor b, Matrix& total) {
  omp_set_num_threads(1);  // For this thread only. The sums' order then depends on shapes alone.
  const int64_t depth = a.transposed ? a.matrix.rows : a.matrix.columns;
  const dnnl_status_t status =
      dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', total.rows, total.columns,
                 depth, 1, a.matrix.values.data(), a.matrix.columns, b.matrix.values.data(),
                 b.matrix.columns, 1, total.values.data(), total.columns);
  if (status != dnnl_success)
    Violation("oneDNN cannot multiply: status ", static_cast<int>(status));
}

Matrix Product(Factor a, Factor b) {
  Matrix product(a.transposed ? a.matrix.columns : a.matrix.rows,
                 b.transposed ? b.matrix.rows : b.matrix.columns);
  AddProduct(a, b, product);
  return product;
}

void UseWorkspace(const char* what, void* workspace, size_t bytes, int gpu) {
  if (bytes == 0) return;
  Machine::Get().memory().CheckOnGpu(what, workspace, bytes, gpu, 256);
  // Both ends, which is where it would overlap a neighbour.
  const size_t touched = std::min<size_t>(bytes, 4096);
  std::memset(workspace, 0xFF, touched);
  std::memset(static_cast<std::byte*>(workspace) + bytes - touched, 0xFF, touched);
}

}  // namespace troupe::emulator
