// Kinds that compute each element from the matching elements of their inputs, which broadcast as in
// NumPy. Infinities, NaN and arguments outside the domain give IEEE results.
//
// scalar_table.inc defines the scalar functions. Those that code elsewhere names have handles here.
#pragma once

#include <cstdint>

#include "job/kinds/op.h"

namespace troupe::ops {

struct Constant {
  TensorType type;
  double value = 0;
};
// -> y, of any dtype.
inline constexpr Kind<Constant> kConstant("constant");

struct Arange {
  DType dtype = DType::kF32;  // Or I32 or I64.
  int64_t count = 0;
  double start = 0;
  double step = 1;
};
// -> y: `start + step * i` at logical index i.
inline constexpr Kind<Arange> kArange("arange");

struct Cast {
  DType to = DType::kF32;
};
// x -> y, between F32, I32, I64 and BOOL. To an integer it truncates and saturates, with NaN as 0.
// To BOOL it is `x != 0`.
inline constexpr Kind<Cast> kCast("cast");

// a, b -> y. They also take I32 and I64, which wrap.
inline constexpr Kind<Plain> kAdd("add");
inline constexpr Kind<Plain> kSub("sub");
inline constexpr Kind<Plain> kMul("mul");
// a, b -> y. The power is C's `powf`.
inline constexpr Kind<Plain> kDiv("div");
inline constexpr Kind<Plain> kPow("pow");
// a, b -> BOOL y. They also take I32 and I64, and the second takes BOOL.
inline constexpr Kind<Plain> kLess("less");
inline constexpr Kind<Plain> kEqual("equal");
// BOOL condition, a, b -> y, of any dtype.
inline constexpr Kind<Plain> kWhere("where");

// x -> y. The first also takes I32 and I64.
inline constexpr Kind<Plain> kNeg("neg");
inline constexpr Kind<Plain> kRelu("relu");
inline constexpr Kind<Plain> kSilu("silu");
inline constexpr Kind<Plain> kTanh("tanh");
inline constexpr Kind<Plain> kSigmoid("sigmoid");
inline constexpr Kind<Plain> kGelu("gelu");
inline constexpr Kind<Plain> kTanhGelu("tanh_gelu");
inline constexpr Kind<Plain> kExp("exp");
inline constexpr Kind<Plain> kLog("log");
inline constexpr Kind<Plain> kSqrt("sqrt");
inline constexpr Kind<Plain> kRsqrt("rsqrt");
inline constexpr Kind<Plain> kSin("sin");
inline constexpr Kind<Plain> kCos("cos");

// dy, y -> dx, from the forward output.
inline constexpr Kind<Plain> kReluBackward("relu_backward");
inline constexpr Kind<Plain> kTanhBackward("tanh_backward");
inline constexpr Kind<Plain> kSigmoidBackward("sigmoid_backward");
// dy, x -> dx, from the forward input.
inline constexpr Kind<Plain> kSiluBackward("silu_backward");
inline constexpr Kind<Plain> kGeluBackward("gelu_backward");
inline constexpr Kind<Plain> kTanhGeluBackward("tanh_gelu_backward");

struct Scale {
  double factor = 1;
};
// x -> y.
inline constexpr Kind<Scale> kScale("scale");

struct Dropout {
  double rate = 0;
  Random random;
};
// x -> y: 0 where the element's random word is below `DropThreshold(rate)`, and otherwise
// `x / (1 - rate)`.
inline constexpr Kind<Dropout> kDropout("dropout");

// a, b -> y: `a / b` rounded down, for integers of one type. A b of 0 is a fault, and gives 0.
inline constexpr Kind<Plain> kFloorDivide("floor_divide");

}  // namespace troupe::ops
