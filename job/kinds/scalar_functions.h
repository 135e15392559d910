// Functions that compute one element from one element of each argument. scalar_table.inc has a row
// for each, and docs/kernels.md says how to add one.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "job/kinds/op.h"

namespace troupe {

struct Term;
struct Terms;

inline constexpr int kMostScalarArguments = 3;

struct ScalarFunction {
  // Which dtypes it takes and gives. All arguments but a condition have one dtype.
  enum class DTypes : uint8_t {
    kFloats,     // Floats to a float.
    kNumbers,    // Floats or integers to the same dtype.
    kOrder,      // Floats or integers to BOOL.
    kEquality,   // Any dtype to BOOL.
    kSelection,  // A BOOL condition, and then any dtype to the same dtype.
  };
  // The arguments in which it is linear, so that partial sums pass through it.
  enum class Linear : uint8_t { kNot, kInFirst, kInEach, kInAllTogether };

  OpKind kind;  // The op that is this function alone.
  int arity = 1;
  DTypes dtypes = DTypes::kFloats;
  Linear linear = Linear::kNot;
  // Its result is F32 under mixed precision. That suits results which span many orders of
  // magnitude, because they mostly go on into sums and losses.
  bool gives_f32 = false;
  // Rounding an argument can change its result by a whole step. In a chain it therefore sees a BF16
  // tensor rounded, as every other kernel that reads the tensor does.
  bool jumps = false;
  // It is another function's gradient, from dy and that function's argument or result.
  bool is_backward = false;
  // It is a view or has attributes, so its op, its reference and its cases are written by hand.
  bool is_special = false;

  // What the kernels are tested against, in double precision.
  double (*exact)(std::span<const double> x) = nullptr;
  // The error that those tests allow on top of a relative one, as a share of the largest result.
  double slack = 0;
  // For each argument, its gradient before broadcasting is undone. Null: none flows.
  std::array<Term (*)(const Terms&), kMostScalarArguments> gradients = {};

  // The kind as a whole op, unless it is special.
  ops::Kind<ops::Plain> handle() const {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): a kind's name is a literal.
    return ops::Kind<ops::Plain>(kind.name().data());
  }
  bool compares() const { return dtypes == DTypes::kOrder || dtypes == DTypes::kEquality; }
  bool selects() const { return dtypes == DTypes::kSelection; }
};

// In the table's order, which is also that of each device's functors.
std::span<const ScalarFunction> ScalarFunctions();
// The position of a kind in the table, or -1.
int ScalarFunctionIndex(OpKind kind);
// Null for a kind that is not in the table.
const ScalarFunction* FindScalarFunction(OpKind kind);

}  // namespace troupe
