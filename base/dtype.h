#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace troupe {

// Numbered as in the job schema. A kBool element is one byte, 0 or 1.
enum class DType : uint8_t { kF32, kBF16, kI32, kI64, kBool };

constexpr int64_t SizeOf(DType dtype) { return std::array{4, 2, 4, 8, 1}[static_cast<int>(dtype)]; }

constexpr std::string_view NameOf(DType dtype) {
  return std::array{"F32", "BF16", "I32", "I64", "BOOL"}[static_cast<int>(dtype)];
}

constexpr bool IsFloat(DType dtype) { return dtype == DType::kF32 || dtype == DType::kBF16; }
constexpr bool IsInteger(DType dtype) { return dtype == DType::kI32 || dtype == DType::kI64; }

}  // namespace troupe
