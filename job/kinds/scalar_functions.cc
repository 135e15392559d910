#include "job/kinds/scalar_functions.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/terms.h"

namespace troupe {
namespace {

// What the table's rows are written with.

using enum ScalarFunction::DTypes;
using enum ScalarFunction::Linear;
using X = std::span<const double>;
using T = const Terms&;

constexpr OpKind Named(const char* name) { return ops::Kind<ops::Plain>(name); }

Term Where(Term condition, Term a, Term b) { return Call(ops::kWhere, {condition, a, b}); }

// `x`, with 1 in place of 0.
Term OneForZero(Term x) {
  const Term is_zero = Call(ops::kEqual, {x, Scalar(x, 0)});
  return Where(is_zero, Scalar(x, 1), x);
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Each GELU is x * gate(x).
struct Gate {
  double value;
  double slope;
};
constexpr double kRootOfTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

Gate GeluGate(double x) {
  return {std::erfc(-x / std::numbers::sqrt2) / 2, kRootOfTwoOverPi / 2 * std::exp(-x * x / 2)};
}

Gate TanhGeluGate(double x) {
  const double u = kRootOfTwoOverPi * (x + 0.044715 * x * x * x);
  return {Sigmoid(2 * u),
          kRootOfTwoOverPi * (1 + 3 * 0.044715 * x * x) / std::pow(std::cosh(u), 2) / 2};
}

double GeluSlope(Gate (*gate)(double), double x) { return gate(x).value + x * gate(x).slope; }

constexpr auto kTable = std::to_array<ScalarFunction>({
#define TROUPE_SCALAR_FUNCTION(Functor, ...) {__VA_ARGS__},
#include "job/kinds/scalar_table.inc"
});

}  // namespace

std::span<const ScalarFunction> ScalarFunctions() { return kTable; }

int ScalarFunctionIndex(OpKind kind) {
  const auto* row = std::ranges::find(kTable, kind, &ScalarFunction::kind);
  return row == kTable.end() ? -1 : static_cast<int>(row - kTable.begin());
}

const ScalarFunction* FindScalarFunction(OpKind kind) {
  const int index = ScalarFunctionIndex(kind);
  return index < 0 ? nullptr : &kTable[index];
}

}  // namespace troupe
