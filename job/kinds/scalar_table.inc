// The table of scalar functions. A row is the name of its functor on each device, and then the
// fields of a ScalarFunction (scalar_functions.h). The row's kind has a handle in elementwise.h only
// if other code names it. A job can use the kinds that job/ops.proto has a field for.
//
// A file defines TROUPE_SCALAR_FUNCTION(Functor, ...) and includes this one. Only
// scalar_functions.cc reads the fields.

// The functors of scale and dropout get a factor as a second argument.
TROUPE_SCALAR_FUNCTION(Identity, .kind = ops::kIdentity, .is_special = true)
TROUPE_SCALAR_FUNCTION(Scale, .kind = ops::kScale, .is_special = true)
TROUPE_SCALAR_FUNCTION(Dropout, .kind = ops::kDropout, .is_special = true)

// Arithmetic.
TROUPE_SCALAR_FUNCTION(Neg, .kind = ops::kNeg, .dtypes = kNumbers, .linear = kInFirst,
                       .exact = [](X x) { return -x[0]; },
                       .gradients = {[](T t) { return -t.dy; }})
TROUPE_SCALAR_FUNCTION(Add, .kind = ops::kAdd, .arity = 2, .dtypes = kNumbers,
                       .linear = kInAllTogether,
                       .exact = [](X x) { return x[0] + x[1]; },
                       .gradients = {[](T t) { return t.dy; }, [](T t) { return t.dy; }})
TROUPE_SCALAR_FUNCTION(Sub, .kind = ops::kSub, .arity = 2, .dtypes = kNumbers,
                       .linear = kInAllTogether,
                       .exact = [](X x) { return x[0] - x[1]; },
                       .gradients = {[](T t) { return t.dy; }, [](T t) { return -t.dy; }})
TROUPE_SCALAR_FUNCTION(Mul, .kind = ops::kMul, .arity = 2, .dtypes = kNumbers, .linear = kInEach,
                       .exact = [](X x) { return x[0] * x[1]; },
                       .gradients = {[](T t) { return t.dy * t.x[1]; },
                                     [](T t) { return t.dy * t.x[0]; }})
TROUPE_SCALAR_FUNCTION(Div, .kind = ops::kDiv, .arity = 2, .linear = kInFirst,
                       .exact = [](X x) { return x[0] / x[1]; },
                       .gradients = {[](T t) { return t.dy / t.x[1]; },
                                     [](T t) { return -(t.dy / t.x[1] * t.y); }})
// At a base of 0, both gradients would be 0 times infinity where the slope is 0.
TROUPE_SCALAR_FUNCTION(Pow, .kind = ops::kPow, .arity = 2, .gives_f32 = true,
                       .exact = [](X x) { return std::pow(x[0], x[1]); },
                       .gradients = {[](T t) {
                                       const Term lowered = OneForZero(t.x[1]) - 1;
                                       const Term power = Call(ops::kPow, {t.x[0], lowered});
                                       return t.dy * t.x[1] * power;
                                     },
                                     [](T t) {
                                       return t.dy * (t.y * Call(ops::kLog, {OneForZero(t.x[0])}));
                                     }})

// Comparing and selecting. A functor sees a BOOL as 0 or 1.
TROUPE_SCALAR_FUNCTION(Less, .kind = ops::kLess, .arity = 2, .dtypes = kOrder, .jumps = true,
                       .exact = [](X x) { return x[0] < x[1] ? 1.0 : 0.0; })
TROUPE_SCALAR_FUNCTION(Equal, .kind = ops::kEqual, .arity = 2, .dtypes = kEquality, .jumps = true,
                       .exact = [](X x) { return x[0] == x[1] ? 1.0 : 0.0; })
TROUPE_SCALAR_FUNCTION(Where, .kind = ops::kWhere, .arity = 3, .dtypes = kSelection,
                       .linear = kInAllTogether,
                       .exact = [](X x) { return x[0] != 0 ? x[1] : x[2]; },
                       .gradients = {nullptr,
                                     [](T t) { return Where(t.x[0], t.dy, Scalar(t.dy, 0)); },
                                     [](T t) { return Where(t.x[0], Scalar(t.dy, 0), t.dy); }})

// Functions of a float.
TROUPE_SCALAR_FUNCTION(Exp, .kind = ops::kExp, .gives_f32 = true,
                       .exact = [](X x) { return std::exp(x[0]); },
                       .gradients = {[](T t) { return t.dy * t.y; }})
// A logarithm near 1 is small, and only its absolute error is.
TROUPE_SCALAR_FUNCTION(Log, .kind = ops::kLog, .gives_f32 = true,
                       .exact = [](X x) { return std::log(x[0]); }, .slack = 1e-7,
                       .gradients = {[](T t) { return t.dy / t.x[0]; }})
TROUPE_SCALAR_FUNCTION(Log1p, .kind = Named("log1p"), .gives_f32 = true,
                       .exact = [](X x) { return std::log1p(x[0]); },
                       .gradients = {[](T t) { return t.dy / (t.x[0] + 1); }})
TROUPE_SCALAR_FUNCTION(Sqrt, .kind = ops::kSqrt,
                       .exact = [](X x) { return std::sqrt(x[0]); },
                       .gradients = {[](T t) { return t.dy / (t.y * 2); }})
TROUPE_SCALAR_FUNCTION(Rsqrt, .kind = ops::kRsqrt, .gives_f32 = true,
                       .exact = [](X x) { return 1 / std::sqrt(x[0]); },
                       .gradients = {[](T t) { return t.dy * (t.y * t.y * t.y * -0.5); }})
TROUPE_SCALAR_FUNCTION(Sin, .kind = ops::kSin,
                       .exact = [](X x) { return std::sin(x[0]); },
                       .gradients = {[](T t) { return t.dy * Call(ops::kCos, {t.x[0]}); }})
TROUPE_SCALAR_FUNCTION(Cos, .kind = ops::kCos,
                       .exact = [](X x) { return std::cos(x[0]); },
                       .gradients = {[](T t) { return t.dy * -Call(ops::kSin, {t.x[0]}); }})
TROUPE_SCALAR_FUNCTION(Erf, .kind = Named("erf"),
                       .exact = [](X x) { return std::erf(x[0]); },
                       .gradients = {[](T t) {
                         const Term bell = Call(ops::kExp, {-(t.x[0] * t.x[0])});
                         return t.dy * (bell * (2 * std::numbers::inv_sqrtpi));
                       }})
// The gradient selects zeros, because an infinite dy times 0 would be NaN.
TROUPE_SCALAR_FUNCTION(Floor, .kind = Named("floor"), .jumps = true,
                       .exact = [](X x) { return std::floor(x[0]); },
                       .gradients = {[](T t) {
                         const Term never = Scalar(t.dy, 0, DType::kBool);
                         return Where(never, t.dy, Scalar(t.dy, 0));
                       }})

// Activations.
TROUPE_SCALAR_FUNCTION(Softplus, .kind = Named("softplus"),
                       .exact = [](X x) {
                         return (x[0] > 0 ? x[0] : 0) + std::log1p(std::exp(-std::abs(x[0])));
                       },
                       .gradients = {[](T t) { return t.dy * Call(ops::kSigmoid, {t.x[0]}); }})
TROUPE_SCALAR_FUNCTION(Relu, .kind = ops::kRelu,
                       .exact = [](X x) { return x[0] < 0 ? 0 : x[0]; },
                       .gradients = {[](T t) { return Call(ops::kReluBackward, {t.dy, t.y}); }})
TROUPE_SCALAR_FUNCTION(Tanh, .kind = ops::kTanh,
                       .exact = [](X x) { return std::tanh(x[0]); },
                       .gradients = {[](T t) { return Call(ops::kTanhBackward, {t.dy, t.y}); }})
TROUPE_SCALAR_FUNCTION(Sigmoid, .kind = ops::kSigmoid,
                       .exact = [](X x) { return Sigmoid(x[0]); },
                       .gradients = {[](T t) { return Call(ops::kSigmoidBackward, {t.dy, t.y}); }})
TROUPE_SCALAR_FUNCTION(Silu, .kind = ops::kSilu,
                       .exact = [](X x) { return x[0] * Sigmoid(x[0]); },
                       .gradients = {[](T t) { return Call(ops::kSiluBackward, {t.dy, t.x[0]}); }})
TROUPE_SCALAR_FUNCTION(Gelu, .kind = ops::kGelu,
                       .exact = [](X x) { return x[0] * GeluGate(x[0]).value; },
                       .gradients = {[](T t) { return Call(ops::kGeluBackward, {t.dy, t.x[0]}); }})
// Its gate underflows a little before the product does.
TROUPE_SCALAR_FUNCTION(TanhGelu, .kind = ops::kTanhGelu,
                       .exact = [](X x) { return x[0] * TanhGeluGate(x[0]).value; }, .slack = 1e-30,
                       .gradients = {[](T t) {
                         return Call(ops::kTanhGeluBackward, {t.dy, t.x[0]});
                       }})

// Their gradients, which are one step rather than several because training spends time in them.
TROUPE_SCALAR_FUNCTION(ReluBackward, .kind = ops::kReluBackward, .arity = 2, .linear = kInFirst,
                       .is_backward = true,
                       .exact = [](X x) { return x[1] > 0 ? x[0] : 0; })
TROUPE_SCALAR_FUNCTION(TanhBackward, .kind = ops::kTanhBackward, .arity = 2, .linear = kInFirst,
                       .is_backward = true,
                       .exact = [](X x) { return x[0] * (1 - x[1] * x[1]); }, .slack = 5e-6)
TROUPE_SCALAR_FUNCTION(SigmoidBackward, .kind = ops::kSigmoidBackward, .arity = 2,
                       .linear = kInFirst, .is_backward = true,
                       .exact = [](X x) { return x[0] * x[1] * (1 - x[1]); })
TROUPE_SCALAR_FUNCTION(SiluBackward, .kind = ops::kSiluBackward, .arity = 2, .linear = kInFirst,
                       .is_backward = true,
                       .exact = [](X x) {
                         return x[0] * Sigmoid(x[1]) * (1 + x[1] * Sigmoid(-x[1]));
                       },
                       .slack = 5e-6)
TROUPE_SCALAR_FUNCTION(GeluBackward, .kind = ops::kGeluBackward, .arity = 2, .linear = kInFirst,
                       .is_backward = true,
                       .exact = [](X x) { return x[0] * GeluSlope(GeluGate, x[1]); }, .slack = 5e-6)
TROUPE_SCALAR_FUNCTION(TanhGeluBackward, .kind = ops::kTanhGeluBackward, .arity = 2,
                       .linear = kInFirst, .is_backward = true,
                       .exact = [](X x) { return x[0] * GeluSlope(TanhGeluGate, x[1]); },
                       .slack = 5e-6)

#undef TROUPE_SCALAR_FUNCTION
