// The kinds that compute each output element from one element of each input.

#include <algorithm>
#include <array>
#include <cmath>

#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/scalar_functions.h"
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

void Expand(KernelCase& test) {
  Map(test, [](double x, double) { return x; });
}

void Exact(KernelCase& test) {
  const ScalarFunction& function = *FindScalarFunction(test.op.kind());
  ForEachPosition(test.outputs[0].shape, [&](const Shape& at) {
    std::array<double, kMostScalarArguments> arguments = {};
    for (int i = 0; i < function.arity; ++i) arguments[i] = At(test.inputs.at(i), at);
    At(test.outputs[0], at) = function.exact(arguments);
  });
}

// Integers wrap, which doubles cannot.
template <typename Operation>
void Arithmetic(KernelCase& test) {
  const DType dtype = test.outputs[0].dtype;
  if (IsFloat(dtype)) return Exact(test);
  Map(test, [=](double a, double b) { return Wrap(Operation()(Bits(a), Bits(b)), dtype); });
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
  const TestTensor& total = test.outputs[0];
  test.outputs = RunReference({ops::kAdd, {test.inputs[0], total}, {total}}).outputs;
}

void Dropout(KernelCase& test) {
  TestTensor& x = test.inputs[0];
  ForEachPosition(x.shape, [&](const Shape& at) {
    const double factor = DropoutFactor(test, test.op.As<ops::Dropout>(), x, at);
    At(test.outputs[0], at) = factor == 0 ? 0 : At(x, at) * factor;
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
      {ops::kExpand, Expand},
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
  Table table = {
      {ops::kConstant, Constant},
      {ops::kCast, Cast},
      {ops::kAdd, Arithmetic<std::plus<>>},
      {ops::kSub, Arithmetic<std::minus<>>},
      {ops::kMul, Arithmetic<std::multiplies<>>},
      {ops::kNeg, Arithmetic<Negation>},
      {ops::kScale, Scale},
      {ops::kAccumulate, Accumulate},
      {ops::kDropout, Dropout},
  };
  // The first entry for a kind counts.
  for (const ScalarFunction& function : ScalarFunctions()) {
    if (!function.is_special) table.emplace_back(function.kind, Exact);
  }
  return table;
}

}  // namespace troupe::reference
