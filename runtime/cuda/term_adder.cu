#include <algorithm>

#include "runtime/cuda/grid.cuh"
#include "runtime/cuda/term_adder.h"
#include "runtime/kernels/float_pointer.h"

namespace troupe::cuda {

// All go in one launch, because the total may overwrite any of them.
struct TermAdder::Terms {
  static constexpr int kCapacity = 256;
  int count;
  const void* data[kCapacity];
};

namespace {

template <typename T>
__global__ void AddTerms(TermAdder::Terms terms, int64_t count, void* total) {
  ForEachElement(count, [&](int64_t i) {
    T sum = static_cast<const T*>(terms.data[0])[i];
    for (int term = 1; term < terms.count; ++term)
      sum += static_cast<const T*>(terms.data[term])[i];
    static_cast<T*>(total)[i] = sum;
  });
}

__global__ void AddBF16Terms(TermAdder::Terms terms, int64_t count, void* total) {
  ForEachElement(count, [&](int64_t i) {
    float sum = FromBF16(static_cast<const uint16_t*>(terms.data[0])[i]);
    for (int term = 1; term < terms.count; ++term)
      sum += FromBF16(static_cast<const uint16_t*>(terms.data[term])[i]);
    static_cast<uint16_t*>(total)[i] = ToBF16(sum);
  });
}

}  // namespace

// Unsigned, so that overflow wraps.
TermAdder::TermAdder()
    : add_f32_(AddTerms<float>),
      add_bf16_(AddBF16Terms),
      add_i32_(AddTerms<uint32_t>),
      add_i64_(AddTerms<uint64_t>) {}

absl::Status TermAdder::Add(Stream& stream, void* total, std::span<const void* const> terms,
                            int64_t count, DType dtype) const {
  if (dtype != DType::kF32 && dtype != DType::kBF16 && !IsInteger(dtype)) {
    return absl::UnimplementedError(absl::StrCat("cannot sum ", NameOf(dtype), " values"));
  }
  if (terms.size() > Terms::kCapacity) {
    return Refusal("at most ", Terms::kCapacity, " ranks can share GPUs as threads");
  }
  Terms table = {static_cast<int>(terms.size())};
  std::copy(terms.begin(), terms.end(), table.data);
  const Function& add = dtype == DType::kF32    ? add_f32_
                        : dtype == DType::kBF16 ? add_bf16_
                        : dtype == DType::kI32  ? add_i32_
                                                : add_i64_;
  return add.Start(stream, BlocksForElements(count), table, count, total);
}

}  // namespace troupe::cuda
