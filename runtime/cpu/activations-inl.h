// Functions of one float and their gradients, which take dy and the forward input or output.

// Highway includes this file once for each instruction set, and flips the guard in between.
#if defined(TROUPE_RUNTIME_CPU_ACTIVATIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TROUPE_RUNTIME_CPU_ACTIVATIONS_INL_H
#undef TROUPE_RUNTIME_CPU_ACTIVATIONS_INL_H
#else
#define TROUPE_RUNTIME_CPU_ACTIVATIONS_INL_H
#endif

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"
#include "runtime/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {

HWY_INLINE Floats Relu(Floats x) { return hn::IfThenZeroElse(hn::Lt(x, Splat(0.0F)), x); }
HWY_INLINE Floats ReluGradient(Floats dy, Floats y) {
  return hn::IfThenZeroElse(hn::Le(y, Splat(0.0F)), dy);
}

HWY_INLINE Floats SquareRoot(Floats x) { return hn::Sqrt(x); }
HWY_INLINE Floats InverseSquareRoot(Floats x) { return hn::Div(Splat(1.0F), hn::Sqrt(x)); }

// Highway's Log and Tanh cover ordinary arguments only.
HWY_INLINE Floats Logarithm(Floats x) {
  Floats y = hn::IfThenElse(hn::Lt(x, Splat(kInfinity)), hn::Log(FloatTag(), x), x);
  y = hn::IfThenElse(hn::Eq(x, Splat(0.0F)), Splat(-kInfinity), y);
  return hn::IfThenElse(hn::Lt(x, Splat(0.0F)), hn::NaN(FloatTag()), y);
}

HWY_INLINE Floats HyperbolicTangent(Floats x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(FloatTag(), x));
}
HWY_INLINE Floats TanhGradient(Floats dy, Floats y) {
  return hn::Mul(dy, hn::NegMulAdd(y, y, Splat(1.0F)));
}

HWY_INLINE Floats SigmoidGradient(Floats dy, Floats y) {
  return hn::Mul(dy, hn::Mul(y, hn::Sub(Splat(1.0F), y)));
}

HWY_INLINE Floats Silu(Floats x) { return hn::Mul(x, Sigmoid(x)); }
HWY_INLINE Floats SiluGradient(Floats dy, Floats x) {
  const Floats gate = Sigmoid(x);
  return hn::Mul(dy, hn::Add(gate, SigmoidGradient(x, gate)));
}

HWY_INLINE Floats ExactGelu(Floats x) { return hn::Mul(x, NormalDistribution(x, Gaussian(x))); }
HWY_INLINE Floats ExactGeluGradient(Floats dy, Floats x) {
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
HWY_INLINE Floats TanhGeluGradient(Floats dy, Floats x) {
  const Floats gate = TanhGeluGate(x);
  const Floats slope = hn::MulAdd(hn::Mul(x, x), Splat(3 * kGeluCubic), Splat(kGeluLinear));
  return hn::Mul(dy, hn::MulAdd(slope, SigmoidGradient(x, gate), gate));
}

}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
