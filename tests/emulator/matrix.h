// The arithmetic behind the emulated libraries: operands are gathered into float matrices,
// multiplied by oneDNN, and scattered back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace troupe::emulator {

// An operand of F32 or BF16 elements in a GPU's memory.
struct Elements {
  size_t element_bytes() const { return is_bf16 ? 2 : 4; }
  float Load(int64_t index) const;
  void Store(int64_t index, float value) const;

  void* data = nullptr;
  bool is_bf16 = false;
};

// Row-major.
struct Matrix {
  Matrix(int64_t rows, int64_t columns) : rows(rows), columns(columns), values(rows * columns) {}

  float& at(int64_t row, int64_t column) { return values[row * columns + column]; }
  // Calls visit(row, column, value&) for each element.
  template <typename Visit>
  Matrix& ForEach(Visit visit) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) visit(row, column, at(row, column));
    }
    return *this;
  }

  int64_t rows;
  int64_t columns;
  std::vector<float> values;
};

// A matrix inside an operand, whose rows are dense and `row_stride` elements apart.
struct MatrixView {
  Matrix Load() const;
  void Store(const Matrix& matrix) const;

  Elements elements;
  int64_t offset;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
};

struct Factor {
  const Matrix& matrix;
  bool transposed = false;
};
// total += a b
void AddProduct(Factor a, Factor b, Matrix& total);
Matrix Product(Factor a, Factor b);

// For a library's workspace, which must be on the GPU, aligned, and large enough. A library leaves
// its own data there, so this does too.
void UseWorkspace(const char* what, void* workspace, size_t bytes, int gpu);

}  // namespace troupe::emulator
