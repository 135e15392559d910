// Lets the table of scalar functions write derivatives as formulas, without knowing of graphs.
#pragma once

#include <array>
#include <initializer_list>
#include <utility>

#include "job/kinds/elementwise.h"
#include "job/kinds/op.h"
#include "job/kinds/scalar_functions.h"

namespace troupe {

class TermEmitter;

// A tensor in the backward pass. Arithmetic on it appends ops.
struct Term {
  TermEmitter* emitter = nullptr;
  int value = -1;
};

class TermEmitter {
 public:
  virtual ~TermEmitter() = default;
  virtual Term Emit(Op op, std::initializer_list<Term> arguments) = 0;
};

// What a derivative is made from.
struct Terms {
  Term dy;                                   // The result's gradient.
  Term y;                                    // The result.
  std::array<Term, kMostScalarArguments> x;  // The arguments.
};

inline Term Call(Op op, std::initializer_list<Term> arguments) {
  return arguments.begin()->emitter->Emit(std::move(op), arguments);
}
// A scalar, in the graph that `beside` is in.
inline Term Scalar(Term beside, double value, DType dtype = DType::kF32) {
  return beside.emitter->Emit(ops::kConstant({{dtype}, value}), {});
}

inline Term operator-(Term x) { return Call(ops::kNeg, {x}); }
inline Term operator+(Term a, Term b) { return Call(ops::kAdd, {a, b}); }
inline Term operator-(Term a, Term b) { return Call(ops::kSub, {a, b}); }
inline Term operator*(Term a, Term b) { return Call(ops::kMul, {a, b}); }
inline Term operator/(Term a, Term b) { return Call(ops::kDiv, {a, b}); }
inline Term operator+(Term a, double b) { return a + Scalar(a, b); }
inline Term operator-(Term a, double b) { return a - Scalar(a, b); }
inline Term operator*(Term a, double b) { return Call(ops::kScale({b}), {a}); }

}  // namespace troupe
