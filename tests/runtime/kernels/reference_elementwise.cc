// The kinds that compute each output element from one element of each input.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/step.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe::reference {
namespace {

Shape Moved(Shape position, int64_t axis, int64_t distance) {
  position[axis] += distance;
  return position;
}

// Fills the output from the input's positions that are `start` further along the axis.
void Extract(KernelCase& test, int64_t start) {
  const int64_t axis = AxisOf(test.op);
  ForEachPosition(test.outputs[0].shape, [&](const Shape& at) {
    At(test.outputs[0], at) = At(test.inputs[0], Moved(at, axis, start));
  });
}

void Insert(KernelCase& test, TestTensor& part, int64_t start) {
  const int64_t axis = AxisOf(test.op);
  ForEachPosition(part.shape, [&](const Shape& at) {
    At(test.outputs[0], Moved(at, axis, start)) = At(part, at);
  });
}

int64_t Length(const KernelCase& test, const Operand& operand) {
  return operand.shape[AxisOf(test.op)];
}

void Transpose(KernelCase& test) {
  const Shape permutation = test.op.As<ops::Transpose>().perm;
  ForEachPosition(test.outputs[0].shape, [&](const Shape& at) {
    Shape from(at.size());
    for (size_t axis = 0; axis < at.size(); ++axis) from[permutation[axis]] = at[axis];
    At(test.outputs[0], at) = At(test.inputs[0], from);
  });
}

// Calls visit(element of `whole`, element of `diagonal`) for each element of the diagonal.
void ForEachOnDiagonal(const KernelCase& test, TestTensor& whole, TestTensor& diagonal,
                       const std::function<void(double&, double&)>& visit) {
  ForEachPosition(diagonal.shape, [&](const Shape& at) {
    Shape position;
    for (const int64_t axis : test.op.As<ops::Diagonal>().axes) position.push_back(at[axis]);
    visit(At(whole, position), At(diagonal, at));
  });
}

void Diagonal(KernelCase& test) {
  ForEachOnDiagonal(test, test.inputs[0], test.outputs[0], [](double x, double& y) { y = x; });
}

void DiagonalBackward(KernelCase& test) {
  ForEachOnDiagonal(test, test.outputs[0], test.inputs[0], [](double& dx, double dy) { dx = dy; });
}

void Concat(KernelCase& test) {
  int64_t start = 0;
  for (TestTensor& part : test.inputs) {
    Insert(test, part, start);
    start += Length(test, part);
  }
}

void CopyBoxes(KernelCase& test) {
  for (const ops::Box& box : test.op.As<ops::CopyBoxes>().boxes) {
    ForEachPosition(box.shape, [&](const Shape& at) {
      Shape from = at;
      Shape to = at;
      for (size_t axis = 0; axis < at.size(); ++axis) {
        from[axis] += box.input_start[axis];
        to[axis] += box.output_start[axis];
      }
      At(test.outputs[box.output], to) = At(test.inputs[box.input], from);
    });
  }
}

// With one input, `function` gets it twice.
void Map(KernelCase& test, const std::function<double(double, double)>& function) {
  ForEachPosition(test.outputs[0].shape, [&](const Shape& at) {
    At(test.outputs[0], at) = function(At(test.inputs.front(), at), At(test.inputs.back(), at));
  });
}

Function Unary(double (*function)(double)) {
  return [=](KernelCase& test) { Map(test, [=](double x, double) { return function(x); }); };
}

Function Binary(double (*function)(double, double)) {
  return [=](KernelCase& test) { Map(test, function); };
}

template <typename Operation>
void Arithmetic(KernelCase& test) {
  const DType dtype = test.outputs[0].dtype;
  Map(test, [=](double a, double b) {
    return IsFloat(dtype) ? Operation()(a, b) : Wrap(Operation()(Bits(a), Bits(b)), dtype);
  });
}

struct Negation {
  template <typename T>
  T operator()(T x, T /*same*/) const {
    return -x;
  }
};

double Convert(double x, DType dtype) {
  if (IsFloat(dtype)) return x;
  if (dtype == DType::kBool) return x != 0 ? 1 : 0;
  const double limit = dtype == DType::kI32 ? 0x1p31 : 0x1p63;
  return std::isnan(x) ? 0 : std::clamp(std::trunc(x), -limit, limit - 1);
}

void Constant(KernelCase& test) {
  TestTensor& y = test.outputs[0];
  std::ranges::fill(y.values, Convert(test.op.As<ops::Constant>().value, y.dtype));
}

void Cast(KernelCase& test) {
  Map(test, [&](double x, double) { return Convert(x, test.outputs[0].dtype); });
}

void Scale(KernelCase& test) {
  Map(test, [&](double x, double) { return x * test.op.As<ops::Scale>().factor; });
}

void Accumulate(KernelCase& test) {
  if (test.micro_batch == 0) {
    test.outputs[0].values = test.inputs[0].values;
    return;
  }
  test.inputs.push_back(test.outputs[0]);
  Arithmetic<std::plus<>>(test);
  test.inputs.pop_back();
}

void Dropout(KernelCase& test) {
  TestTensor& x = test.inputs[0];
  ForEachPosition(x.shape, [&](const Shape& at) {
    const double factor = DropoutFactor(test, test.op.As<ops::Dropout>(), x, at);
    At(test.outputs[0], at) = factor == 0 ? 0 : At(x, at) * factor;
  });
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// GELU is x * gate(x).
struct Gate {
  double value;
  double slope;
};

Gate GeluGate(const KernelCase& test, double x) {
  const double root = std::sqrt(2 / std::numbers::pi);
  if (!test.op.Is(ops::kTanhGelu, ops::kTanhGeluBackward)) {
    return {std::erfc(-x / std::numbers::sqrt2) / 2, root / 2 * std::exp(-x * x / 2)};
  }
  const double u = root * (x + 0.044715 * x * x * x);
  return {Sigmoid(2 * u), root * (1 + 3 * 0.044715 * x * x) / std::pow(std::cosh(u), 2) / 2};
}

void Gelu(KernelCase& test) {
  Map(test, [&](double x, double) { return x * GeluGate(test, x).value; });
}

void GeluBackward(KernelCase& test) {
  Map(test, [&](double dy, double x) {
    const Gate gate = GeluGate(test, x);
    return dy * (gate.value + x * gate.slope);
  });
}

}  // namespace

Table Movements() {
  return {
      {ops::kTranspose, Transpose},
      {ops::kSlice, [](KernelCase& test) { Extract(test, test.op.As<ops::Slice>().start); }},
      {ops::kPad,
       [](KernelCase& test) { Insert(test, test.inputs[0], test.op.As<ops::Pad>().before); }},
      {ops::kConcat, Concat},
      {ops::kExpand, Unary([](double x) { return x; })},
      {ops::kDiagonal, Diagonal},
      {ops::kDiagonalBackward, DiagonalBackward},
      {ops::kTakeMicroBatch,
       [](KernelCase& test) { Extract(test, test.micro_batch * Length(test, test.outputs[0])); }},
      {ops::kCollectMicroBatches,
       [](KernelCase& test) {
         Insert(test, test.inputs[0], test.micro_batch * Length(test, test.inputs[0]));
       }},
      {ops::kCopyBoxes, CopyBoxes},
  };
}

Table Elementwise() {
  return {
      {ops::kConstant, Constant},
      {ops::kCast, Cast},
      {ops::kAdd, Arithmetic<std::plus<>>},
      {ops::kSub, Arithmetic<std::minus<>>},
      {ops::kMul, Arithmetic<std::multiplies<>>},
      {ops::kNeg, Arithmetic<Negation>},
      {ops::kDiv, Binary([](double a, double b) { return a / b; })},
      {ops::kLess, Binary([](double a, double b) { return a < b ? 1.0 : 0.0; })},
      {ops::kEqual, Binary([](double a, double b) { return a == b ? 1.0 : 0.0; })},
      {ops::kScale, Scale},
      {ops::kRelu, Unary([](double x) { return x < 0 ? 0 : x; })},
      {ops::kSilu, Unary([](double x) { return x * Sigmoid(x); })},
      {ops::kTanh, Unary([](double x) { return std::tanh(x); })},
      {ops::kSigmoid, Unary(Sigmoid)},
      {ops::kExp, Unary([](double x) { return std::exp(x); })},
      {ops::kLog, Unary([](double x) { return std::log(x); })},
      {ops::kSqrt, Unary([](double x) { return std::sqrt(x); })},
      {ops::kRsqrt, Unary([](double x) { return 1 / std::sqrt(x); })},
      {ops::kSin, Unary([](double x) { return std::sin(x); })},
      {ops::kCos, Unary([](double x) { return std::cos(x); })},
      {ops::kPow, Binary([](double a, double b) { return std::pow(a, b); })},
      {ops::kGelu, Gelu},
      {ops::kTanhGelu, Gelu},
      {ops::kReluBackward, Binary([](double dy, double y) { return y > 0 ? dy : 0; })},
      {ops::kTanhBackward, Binary([](double dy, double y) { return dy * (1 - y * y); })},
      {ops::kSigmoidBackward, Binary([](double dy, double y) { return dy * y * (1 - y); })},
      {ops::kSiluBackward,
       Binary([](double dy, double x) { return dy * Sigmoid(x) * (1 + x * Sigmoid(-x)); })},
      {ops::kGeluBackward, GeluBackward},
      {ops::kTanhGeluBackward, GeluBackward},
      {ops::kAccumulate, Accumulate},
      {ops::kDropout, Dropout},
  };
}

}  // namespace troupe::reference
