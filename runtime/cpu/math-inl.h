// Elementary functions of vectors, with IEEE results for infinities and NaN.

#include <array>
#include <cmath>
#include <cstddef>

// Highway includes this file once for each instruction set, and flips the guard in between.
#if defined(TROUPE_RUNTIME_CPU_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TROUPE_RUNTIME_CPU_MATH_INL_H
#undef TROUPE_RUNTIME_CPU_MATH_INL_H
#else
#define TROUPE_RUNTIME_CPU_MATH_INL_H
#endif

#include "hwy/highway.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {

// Coefficients run from the highest power down.
template <size_t kCount>
HWY_INLINE Floats Polynomial(Floats x, const std::array<float, kCount>& coefficients) {
  Floats sum = Splat(coefficients[0]);
#pragma GCC unroll 16
  for (size_t i = 1; i < kCount; ++i) sum = hn::MulAdd(sum, x, Splat(coefficients[i]));
  return sum;
}

// x * 2^power, for a whole `power` between -252 and 254.
HWY_INLINE Floats TimesPowerOfTwo(Floats x, Floats power) {
#if HWY_TARGET <= HWY_AVX3
  return hn::MulByFloorPow2(x, power);
#else
  // Two factors, because one float cannot hold them all.
  const auto whole = hn::ConvertInRangeTo(hn::RebindToSigned<FloatTag>(), power);
  const auto half = hn::ShiftRight<1>(whole);
  const auto bias = Splat(int32_t{127});
  const Floats first = hn::BitCast(FloatTag(), hn::ShiftLeft<23>(hn::Add(half, bias)));
  const Floats second =
      hn::BitCast(FloatTag(), hn::ShiftLeft<23>(hn::Add(hn::Sub(whole, half), bias)));
  return hn::Mul(hn::Mul(x, first), second);
#endif
}

// Highway's own Exp is not defined for large arguments or NaN.
HWY_INLINE Floats Exponential(Floats x) {
  // Masked scores come here in bulk, and arithmetic that underflows is slow on many processors.
  const auto vanishes = hn::Lt(x, Splat(-104.0F));
  x = hn::IfThenZeroElse(vanishes, hn::IfThenElse(hn::Gt(x, Splat(89.0F)), Splat(89.0F), x));
  const Floats power = hn::Round(hn::Mul(x, Splat(1.44269504F)));
  // ln 2 in two parts, of which the first multiplies exactly.
  Floats rest = hn::NegMulAdd(power, Splat(0.693359375F), x);
  rest = hn::NegMulAdd(power, Splat(-2.12194440e-4F), rest);
  // Interpolates exp at Chebyshev points of [-ln 2 / 2, ln 2 / 2].
  constexpr std::array kSeries = {0.00139261818F, 0.00836317763F, 0.0416665546F, 0.16666577F,
                                  0.5F,           1.0F,           1.0F};
  return hn::IfThenZeroElse(vanishes, TimesPowerOfTwo(Polynomial(rest, kSeries), power));
}

// May lose a NaN, which then shows in the sum of exponentials.
template <typename Pointer>
HWY_INLINE float Largest(Pointer row, int64_t size) {
  Floats largest = Splat(-kInfinity);
  ForEachVector(0, size, [&](auto lanes) {
    largest = hn::Max(largest, lanes.Fill(lanes.Load(row), -kInfinity));
  });
  return hn::ReduceMax(FloatTag(), largest);
}

inline float LogSumExpOf(FloatPointer row, int64_t size) {
  const float largest = Largest(row, size);
  const float shift = std::isinf(largest) ? 0 : largest;
  const double sum = SumOver(
      0, size, [=](auto lanes) { return Exponential(hn::Sub(lanes.Load(row), Splat(shift))); });
  return static_cast<float>(shift + std::log(sum));
}

HWY_INLINE Floats Sigmoid(Floats x) {
  return hn::Div(Splat(1.0F), hn::Add(Splat(1.0F), Exponential(hn::Neg(x))));
}

// exp(-x^2 / 2).
HWY_INLINE Floats Gaussian(Floats x) { return Exponential(hn::Mul(hn::Mul(x, x), Splat(-0.5F))); }

// The standard normal distribution function, given Gaussian(x). It computes the tail directly,
// where 1 + erf would cancel.
HWY_INLINE Floats NormalDistribution(Floats x, Floats gaussian) {
  // Interpolates tail / gaussian / t at Chebyshev points in t, for |x| up to 14.5, within 5e-7.
  constexpr std::array kSeries = {0.0372845098F, -0.163714769F, 0.217185282F, -0.0632398458F,
                                  0.133364785F,  0.0985454996F, 0.120957431F, 0.11961714F};
  const Floats t = hn::Div(Splat(1.0F), hn::MulAdd(hn::Abs(x), Splat(0.3F), Splat(1.0F)));
  const Floats tail = hn::Mul(hn::Mul(gaussian, t), Polynomial(t, kSeries));
  return hn::IfThenElse(hn::Lt(x, Splat(0.0F)), tail, hn::Sub(Splat(1.0F), tail));
}

}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
