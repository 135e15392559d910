// Each function calls make(T()), with the type T that a kernel's template should take.
#pragma once

#include <cstdint>

#include "base/dtype.h"

namespace troupe::cuda {

// For the values of F32, I32 or I64.
template <typename Make>
auto WithNumberType(DType dtype, Make make) {
  if (dtype == DType::kI32) return make(int32_t());
  if (dtype == DType::kI64) return make(int64_t());
  return make(float());
}

// For arithmetic on them. Integers are unsigned, so they wrap.
template <typename Make>
auto WithWrappingType(DType dtype, Make make) {
  if (dtype == DType::kI32) return make(uint32_t());
  if (dtype == DType::kI64) return make(uint64_t());
  return make(float());
}

// For moving elements of any dtype: an integer of their size.
template <typename Make>
auto WithBitsType(int64_t element_bytes, Make make) {
  if (element_bytes == sizeof(uint8_t)) return make(uint8_t());
  if (element_bytes == sizeof(uint16_t)) return make(uint16_t());
  if (element_bytes == sizeof(uint32_t)) return make(uint32_t());
  return make(uint64_t());
}

}  // namespace troupe::cuda
