// The CPU's functor for each row of job/kinds/scalar_table.inc. It takes vectors, or else single
// floats. A backward function takes dy, and the forward argument x or result y.

#include <array>
#include <cmath>

// Highway includes this file once for each instruction set, and flips the guard in between.
#if defined(TROUPE_RUNTIME_CPU_SCALAR_FUNCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TROUPE_RUNTIME_CPU_SCALAR_FUNCTIONS_INL_H
#undef TROUPE_RUNTIME_CPU_SCALAR_FUNCTIONS_INL_H
#else
#define TROUPE_RUNTIME_CPU_SCALAR_FUNCTIONS_INL_H
#endif

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"
#include "runtime/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE::scalar {

HWY_INLINE Floats Identity(Floats x) { return x; }
HWY_INLINE Floats Scale(Floats x, Floats factor) { return hn::Mul(x, factor); }
// A dropped infinity is 0 too.
HWY_INLINE Floats Dropout(Floats x, Floats factor) {
  return hn::IfThenZeroElse(hn::Eq(factor, Splat(0.0F)), hn::Mul(x, factor));
}

HWY_INLINE Floats Neg(Floats x) { return hn::Neg(x); }
HWY_INLINE Floats Add(Floats a, Floats b) { return hn::Add(a, b); }
HWY_INLINE Floats Sub(Floats a, Floats b) { return hn::Sub(a, b); }
HWY_INLINE Floats Mul(Floats a, Floats b) { return hn::Mul(a, b); }
HWY_INLINE Floats Div(Floats a, Floats b) { return hn::Div(a, b); }

HWY_INLINE Floats Less(Floats a, Floats b) { return hn::IfThenElseZero(hn::Lt(a, b), Splat(1.0F)); }
HWY_INLINE Floats Equal(Floats a, Floats b) {
  return hn::IfThenElseZero(hn::Eq(a, b), Splat(1.0F));
}
HWY_INLINE Floats Where(Floats condition, Floats a, Floats b) {
  return hn::IfThenElse(hn::Eq(condition, Splat(0.0F)), b, a);
}

// The C library's sin, cos and pow, unlike Highway's, take any argument.
HWY_INLINE float Sin(float x) { return std::sin(x); }
HWY_INLINE float Cos(float x) { return std::cos(x); }
// Models mostly square, as in a norm, and the gradient of that has the exponent 1.
HWY_INLINE float Pow(float base, float exponent) {
  if (exponent == 2) return base * base;
  return exponent == 1 ? base : std::pow(base, exponent);
}

HWY_INLINE Floats Floor(Floats x) { return hn::Floor(x); }
HWY_INLINE Floats Sqrt(Floats x) { return hn::Sqrt(x); }
HWY_INLINE Floats Rsqrt(Floats x) { return hn::Div(Splat(1.0F), hn::Sqrt(x)); }
HWY_INLINE Floats Exp(Floats x) { return Exponential(x); }

// Highway's Log and Tanh cover ordinary arguments only.
HWY_INLINE Floats Log(Floats x) {
  Floats y = hn::IfThenElse(hn::Lt(x, Splat(kInfinity)), hn::Log(FloatTag(), x), x);
  y = hn::IfThenElse(hn::Eq(x, Splat(0.0F)), Splat(-kInfinity), y);
  return hn::IfThenElse(hn::Lt(x, Splat(0.0F)), hn::NaN(FloatTag()), y);
}

// Adding 1 rounds x. Multiplying by the ratio of x to what is left of it makes up for that.
HWY_INLINE Floats Log1p(Floats x) {
  const Floats sum = hn::Add(x, Splat(1.0F));
  const auto is_x = hn::Or(hn::Eq(sum, Splat(1.0F)), hn::Eq(x, Splat(kInfinity)));
  return hn::IfThenElse(is_x, x, hn::Mul(Log(sum), hn::Div(x, hn::Sub(sum, Splat(1.0F)))));
}

HWY_INLINE Floats Erf(Floats x) {
  // Taylor's series of erf(x) / x in x^2, for |x| below 1, where 1 - erfc would cancel.
  constexpr std::array kSeries = {1.48071928e-8F, -1.63658447e-7F, 1.64621144e-6F, -1.49256504e-5F,
                                  1.20553330e-4F, -8.54832702e-4F, 5.22397763e-3F, -2.68661706e-2F,
                                  1.12837917e-1F, -3.76126389e-1F, 1.12837917F};
  const Floats near = hn::Mul(x, Polynomial(hn::Mul(x, x), kSeries));
  // erfc(|x|) is twice the normal distribution's tail. From 4 on, erf rounds to 1.
  const Floats size = hn::IfThenElse(hn::Gt(hn::Abs(x), Splat(4.0F)), Splat(4.0F), hn::Abs(x));
  const Floats point = hn::Mul(size, Splat(-1.41421356F));
  const Floats tail = NormalDistribution(point, Gaussian(point));
  const Floats far = hn::CopySign(hn::NegMulAdd(Splat(2.0F), tail, Splat(1.0F)), x);
  return hn::IfThenElse(hn::Lt(size, Splat(1.0F)), near, far);
}

HWY_INLINE Floats Relu(Floats x) { return hn::IfThenZeroElse(hn::Lt(x, Splat(0.0F)), x); }
HWY_INLINE Floats ReluBackward(Floats dy, Floats y) {
  return hn::IfThenZeroElse(hn::Le(y, Splat(0.0F)), dy);
}

HWY_INLINE Floats Softplus(Floats x) {
  return hn::Add(Relu(x), Log1p(Exponential(hn::Neg(hn::Abs(x)))));
}

HWY_INLINE Floats Tanh(Floats x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(FloatTag(), x));
}
HWY_INLINE Floats TanhBackward(Floats dy, Floats y) {
  return hn::Mul(dy, hn::NegMulAdd(y, y, Splat(1.0F)));
}

using HWY_NAMESPACE::Sigmoid;
HWY_INLINE Floats SigmoidBackward(Floats dy, Floats y) {
  return hn::Mul(dy, hn::Mul(y, hn::Sub(Splat(1.0F), y)));
}

HWY_INLINE Floats Silu(Floats x) { return hn::Mul(x, Sigmoid(x)); }
HWY_INLINE Floats SiluBackward(Floats dy, Floats x) {
  const Floats gate = Sigmoid(x);
  return hn::Mul(dy, hn::Add(gate, SigmoidBackward(x, gate)));
}

HWY_INLINE Floats Gelu(Floats x) { return hn::Mul(x, NormalDistribution(x, Gaussian(x))); }
HWY_INLINE Floats GeluBackward(Floats dy, Floats x) {
  const Floats gaussian = Gaussian(x);
  const Floats density = hn::Mul(gaussian, Splat(0.398942280F));
  return hn::Mul(dy, hn::MulAdd(x, density, NormalDistribution(x, gaussian)));
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the tail. 2u is a cubic in x.
inline constexpr float kGeluLinear = 1.59576912F;  // 2 sqrt(2 / pi).
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

HWY_INLINE Floats TanhGeluGate(Floats x) {
  return Sigmoid(hn::Mul(x, hn::MulAdd(hn::Mul(x, x), Splat(kGeluCubic), Splat(kGeluLinear))));
}
HWY_INLINE Floats TanhGelu(Floats x) { return hn::Mul(x, TanhGeluGate(x)); }
HWY_INLINE Floats TanhGeluBackward(Floats dy, Floats x) {
  const Floats gate = TanhGeluGate(x);
  const Floats slope = hn::MulAdd(hn::Mul(x, x), Splat(3 * kGeluCubic), Splat(kGeluLinear));
  return hn::Mul(dy, hn::MulAdd(slope, SigmoidBackward(x, gate), gate));
}

}  // namespace troupe::HWY_NAMESPACE::scalar
HWY_AFTER_NAMESPACE();

#endif
