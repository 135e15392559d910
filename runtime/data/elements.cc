#include "runtime/data/elements.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

namespace troupe {
namespace {

static_assert(std::endian::native == std::endian::little);

// The stored types that C++ lacks. Widen gives the value of each.
enum class BoolByte : uint8_t {};
enum class F8E4M3 : uint8_t {};
enum class F8E5M2 : uint8_t {};
enum class F16 : uint16_t {};
enum class BF16 : uint16_t {};

template <typename Number>
Number Widen(Number value) {
  return value;
}

uint8_t Widen(BoolByte value) { return value == BoolByte{0} ? 0 : 1; }

float Widen(BF16 value) { return std::bit_cast<float>(static_cast<uint32_t>(value) << 16U); }

float Widen(F16 value) {
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t rest = bits & 0x7FFFU;
  // Normal numbers change their exponent's bias from 15 to 127; infinities and NaNs fill it.
  const uint32_t rebias = rest >= 0x7C00 ? 255 - 31 : 127 - 15;
  const float magnitude = rest < 0x400 ? static_cast<float>(rest) * 0x1p-24F
                                       : std::bit_cast<float>((rest << 13U) + (rebias << 23U));
  return bits == rest ? magnitude : -magnitude;
}

float Widen(F8E5M2 value) { return Widen(static_cast<F16>(static_cast<uint32_t>(value) << 8U)); }

// Has no infinity. The other values are those of an F16 with the same fields, times 2^8.
float Widen(F8E4M3 value) {
  const auto bits = static_cast<uint32_t>(value);
  if ((bits & 0x7FU) == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  return Widen(static_cast<F16>(((bits & 0x80U) << 8U) | ((bits & 0x7FU) << 7U))) * 0x1p8F;
}

BF16 RoundToBF16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return BF16{0x7FC0};
  return static_cast<BF16>((bits + 0x7FFF + ((bits >> 16U) & 1U)) >> 16U);
}

template <typename Integer, typename Number>
bool Fits(Number value) {
  if constexpr (std::is_integral_v<Number>) {
    return std::in_range<Integer>(value);
  } else {
    // A power of two, so exact as a float, which the largest integer is not.
    constexpr auto kLowest = static_cast<Number>(std::numeric_limits<Integer>::min());
    return value >= kLowest && value < -kLowest && std::trunc(value) == value;
  }
}

template <typename Out, typename Number>
Out Narrow(Number value) {
  if constexpr (std::is_same_v<Out, BF16>) {
    return RoundToBF16(static_cast<float>(value));
  } else {
    return static_cast<Out>(value);
  }
}

// With every digit, so that 3.0000002 is not reported as a 3 that is no integer.
template <typename Number>
std::string Print(Number value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

template <typename Stored, typename Out>
std::optional<Misfit> Convert(bool big_endian, const std::byte* from, int64_t stride, int64_t count,
                              std::byte* out) {
  if (std::is_same_v<Stored, Out> && !big_endian && stride == 1) {
    std::copy_n(from, count * sizeof(Out), out);
    return std::nullopt;
  }
  for (int64_t index = 0; index < count; ++index) {
    std::array<std::byte, sizeof(Stored)> bytes{};
    std::memcpy(bytes.data(), from + (index * stride * sizeof(Stored)), sizeof(Stored));
    if (big_endian) std::ranges::reverse(bytes);
    const auto value = Widen(std::bit_cast<Stored>(bytes));
    if constexpr (std::is_same_v<Out, int32_t> || std::is_same_v<Out, int64_t>) {
      if (!Fits<Out>(value)) return Misfit{.index = index, .value = Print(value)};
    }
    const Out result = Narrow<Out>(value);
    // No integer overflows a float, and with no test the loop is vectorised.
    if constexpr ((std::is_same_v<Out, float> || std::is_same_v<Out, BF16>) &&
                  !std::is_integral_v<Stored>) {
      if (std::isinf(Widen(result)) && !std::isinf(value)) {
        return Misfit{.index = index, .value = Print(value)};
      }
    }
    std::memcpy(out + (index * sizeof(Out)), &result, sizeof(Out));
  }
  return std::nullopt;
}

// Calls `visit` with a value of the C++ type that stands for `type`.
template <typename Visit>
auto WithType(ElementType type, Visit visit) {
  // clang-format off
  switch (type) {
    case ElementType::kBool: return visit(BoolByte{});
    case ElementType::kI8: return visit(int8_t{});
    case ElementType::kI16: return visit(int16_t{});
    case ElementType::kI32: return visit(int32_t{});
    case ElementType::kI64: return visit(int64_t{});
    case ElementType::kU8: return visit(uint8_t{});
    case ElementType::kU16: return visit(uint16_t{});
    case ElementType::kU32: return visit(uint32_t{});
    case ElementType::kU64: return visit(uint64_t{});
    case ElementType::kF8E4M3: return visit(F8E4M3{});
    case ElementType::kF8E5M2: return visit(F8E5M2{});
    case ElementType::kF16: return visit(F16{});
    case ElementType::kBF16: return visit(BF16{});
    case ElementType::kF32: return visit(float{});
    case ElementType::kF64: break;
  }
  // clang-format on
  return visit(double{});
}

template <typename Visit>
auto WithType(DType dtype, Visit visit) {
  // clang-format off
  switch (dtype) {
    case DType::kF32: return visit(float{});
    case DType::kBF16: return visit(BF16{});
    case DType::kI32: return visit(int32_t{});
    case DType::kI64: return visit(int64_t{});
    case DType::kBool: break;
  }
  // clang-format on
  return visit(bool{});
}

}  // namespace

int64_t SizeOf(ElementType type) {
  return WithType(type, [](auto stored) -> int64_t { return sizeof(stored); });
}

bool IsStoredAs(Encoding encoding, DType dtype) {
  return !encoding.big_endian && WithType(encoding.type, [&]<typename Stored>(Stored) {
    return WithType(dtype, []<typename Out>(Out) { return std::is_same_v<Stored, Out>; });
  });
}

std::optional<Misfit> ConvertElements(Encoding encoding, const std::byte* from, int64_t stride,
                                      int64_t count, DType dtype, std::byte* out) {
  return WithType(encoding.type, [&]<typename Stored>(Stored) {
    return WithType(dtype, [&]<typename Out>(Out) {
      return Convert<Stored, Out>(encoding.big_endian, from, stride, count, out);
    });
  });
}

}  // namespace troupe
