#include "runtime/data/elements.h"

#include <cmath>
#include <limits>
#include <span>

#include "tests/runtime/data/test_files.h"

namespace troupe {
namespace {

using enum ElementType;
using testing::ElementsAre;
using testing::IsNan;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename Out, typename Stored>
std::vector<Out> Convert(ElementType type, const std::vector<Stored>& values, DType dtype) {
  std::vector<Out> out(values.size());
  EXPECT_FALSE(ConvertElements({.type = type}, std::as_bytes(std::span(values)).data(), 1,
                               std::ssize(values), dtype,
                               reinterpret_cast<std::byte*>(out.data())));
  return out;
}

// The value as the error prints it, or "fits".
template <typename Stored>
std::string Fit(ElementType type, Stored value, DType dtype) {
  int64_t out = 0;
  return ConvertElements({.type = type}, reinterpret_cast<const std::byte*>(&value), 1, 1, dtype,
                         reinterpret_cast<std::byte*>(&out))
      .value_or(Misfit{.value = "fits"})
      .value;
}

TEST(ElementsTest, WidensSmallFloats) {
  EXPECT_THAT((Convert<float, uint16_t>(kF16, {0x3C00, 0xC100, 0x7BFF, 1, 0x400, 0xFC00, 0x7E00},
                                        DType::kF32)),
              ElementsAre(1, -2.5, 65504, 0x1p-24, 0x1p-14, -kInfinity, IsNan()));
  EXPECT_THAT((Convert<float, uint16_t>(kBF16, {0x3F80, 0xC020}, DType::kF32)),
              ElementsAre(1, -2.5));
  EXPECT_THAT((Convert<float, uint8_t>(kF8E4M3, {0x38, 0xFE, 1, 0x7F}, DType::kF32)),
              ElementsAre(1, -448, 0x1p-9, IsNan()));
  EXPECT_THAT((Convert<float, uint8_t>(kF8E5M2, {0x3C, 0xFB, 0x7C}, DType::kF32)),
              ElementsAre(1, -57344, kInfinity));
}

TEST(ElementsTest, RoundsToTheNearestEvenBF16) {
  EXPECT_THAT((Convert<uint16_t, float>(kF32, {0x1.01p0, 0x1.03p0, 0x1.0101p0, NAN}, DType::kBF16)),
              ElementsAre(0x3F80, 0x3F82, 0x3F81, 0x7FC0));
}

TEST(ElementsTest, AnythingButZeroIsTrue) {
  EXPECT_THAT((Convert<uint8_t, double>(kF64, {0, -0.0, 0.25, 256}, DType::kBool)),
              ElementsAre(0, 0, 1, 1));
  EXPECT_THAT((Convert<uint8_t, uint8_t>(kBool, {0, 1, 255}, DType::kBool)), ElementsAre(0, 1, 1));
}

TEST(ElementsTest, IntegersTakeOnlyWhatTheyHoldExactly) {
  EXPECT_EQ(Fit(kF32, 3.0000002F, DType::kI32), "3.0000002");
  EXPECT_EQ(Fit(kF32, NAN, DType::kI64), "nan");
  EXPECT_EQ(Fit(kF32, 0x1p31F, DType::kI32), "2147483648");
  EXPECT_EQ(Fit(kF32, -0x1p31F, DType::kI32), "fits");
  EXPECT_EQ(Fit(kF64, 0x1p63, DType::kI64), "9223372036854775808");
  EXPECT_EQ(Fit(kI64, int64_t{-2147483649}, DType::kI32), "-2147483649");
  EXPECT_EQ(Fit(kU32, UINT32_MAX, DType::kI32), "4294967295");
  EXPECT_EQ(Fit(kU32, UINT32_MAX, DType::kI64), "fits");
  EXPECT_EQ(Fit(kU64, UINT64_MAX, DType::kI64), "18446744073709551615");
}

}  // namespace
}  // namespace troupe
