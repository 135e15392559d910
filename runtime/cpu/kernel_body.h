// What the CPU's kernel files share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "runtime/device/kernel.h"
#include "runtime/kernels/kernel_table.h"
#include "runtime/kernels/strided_loop.h"

namespace troupe {

// A prepared kernel that cannot fail. It captures what it worked out from its spec.
using Body = std::function<void(const Launch&)>;

std::unique_ptr<Kernel> KernelFromBody(Body body);
void AddKernel(KernelTable& table, OpKind kind, Body (*prepare)(const KernelSpec&),
               const OperandTypes& types = {});

// Fills the first output with zeros, as a product with an empty operand does.
Body Zeros(const Operand& result);

// For a kernel that may add to its first output; see ops::Matmul.
class Addend {
 public:
  template <typename Attributes>
  Addend(const Attributes& op, const Operand& result)
      : input_(op.addend),
        accumulates_(op.accumulates),
        bytes_(ElementCount(result.shape) * SizeOf(result.dtype)) {}

  bool may_exist() const { return input_ || accumulates_; }
  // Puts it in the output, and returns whether there is one in this launch.
  bool Load(const Launch& launch) const;

 private:
  ops::OptionalInput input_;
  bool accumulates_;
  int64_t bytes_;
};

// Reads element `index` of ids or labels.
inline int64_t IntegerAt(const void* data, DType dtype, int64_t index) {
  return dtype == DType::kI32 ? static_cast<const int32_t*>(data)[index]
                              : static_cast<const int64_t*>(data)[index];
}

// Keeps the first fault. Not for use inside a parallel region.
inline void RecordFault(const Launch& launch, int64_t kernel, int64_t value) {
  if (launch.fault->kernel == 0) *launch.fault = {kernel, value};
}

// Calls visit(zero) with a zero of the C++ type of F32, I32 or I64.
template <typename Visit>
Body WithNumberType(DType dtype, Visit visit) {
  if (dtype == DType::kI32) return visit(int32_t{});
  if (dtype == DType::kI64) return visit(int64_t{});
  return visit(float{});
}

// Calls visit(zero) with a zero of the unsigned type of 1, 2, 4 or 8 bytes.
template <typename Visit>
auto WithElementSize(int64_t bytes, Visit visit) {
  if (bytes == 1) return visit(uint8_t{});
  if (bytes == 2) return visit(uint16_t{});
  if (bytes == 4) return visit(uint32_t{});
  return visit(uint64_t{});
}

// Calls visit(offsets, first, length) for each run along the innermost axis that iterations
// [begin, end) of `loop` cover. Always inlined, so that it takes on its caller's instruction set.
template <int kOperands, typename Visit>
[[gnu::always_inline]] inline void ForEachRun(const StridedLoop<kOperands>& loop, int64_t begin,
                                              int64_t end, Visit visit) {
  const int64_t size = loop.inner_size();
  const int row_axis = std::max(loop.axes - 2, 0);
  while (begin < end) {
    // Dividing to find the offsets costs more than a short row, so step through the next axis out.
    auto offsets = loop.At(begin);
    int64_t column = begin % size;
    for (int64_t row = begin / size % loop.shape[row_axis];
         row < loop.shape[row_axis] && begin < end; ++row) {
      const int64_t length = std::min(size - column, end - begin);
      visit(offsets, begin, length);
      for (int i = 0; i < kOperands; ++i) {
        offsets.of[i] += loop.strides[i][row_axis] - column * loop.inner_stride(i);
      }
      begin += length;
      column = 0;
    }
  }
}

}  // namespace troupe
