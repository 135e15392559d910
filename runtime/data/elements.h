// The element types that files hold, and their conversion to a tensor's dtype.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "base/dtype.h"

namespace troupe {

enum class ElementType : uint8_t {
  kBool,
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF8E4M3,
  kF8E5M2,
  kF16,
  kBF16,
  kF32,
  kF64,
};

int64_t SizeOf(ElementType type);

struct Encoding {
  ElementType type = ElementType::kU8;
  bool big_endian = false;
};

// Whether converting is copying.
bool IsStoredAs(Encoding encoding, DType dtype);

// A value that an integer dtype cannot hold exactly, or a finite one that would become infinite.
struct Misfit {
  int64_t index = 0;  // Among the elements of one call.
  std::string value;
};

// Converts `count` elements that lie `stride` elements apart, at any alignment, and writes them
// densely. Floats round to nearest, and any value but zero is true. Stops at the first misfit.
[[nodiscard]] std::optional<Misfit> ConvertElements(Encoding encoding, const std::byte* from,
                                                    int64_t stride, int64_t count, DType dtype,
                                                    std::byte* out);

}  // namespace troupe
