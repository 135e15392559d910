// Cases for the kinds that move data or work element by element.

#include <array>
#include <cmath>

#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/scalar_functions.h"
#include "job/kinds/step.h"
#include "tests/runtime/kernels/case_list.h"

namespace troupe {
namespace {

using enum DType;

void AddTranspose(CaseList& cases, DType dtype, const Shape& shape, const Shape& permutation) {
  Shape result;
  for (const int64_t axis : permutation) result.push_back(shape[axis]);
  cases.Add(ops::kTranspose({.perm = permutation}), {cases.Values(shape, dtype)},
            {Output(result, dtype)});
}

void AddMovements(CaseList& cases, DType dtype) {
  const auto in = [&](const Shape& shape) { return cases.Values(shape, dtype); };
  const auto out = [&](const Shape& shape) { return Output(shape, dtype); };
  AddTranspose(cases, dtype, {2, 5, 3, 8}, {0, 2, 1, 3});
  AddTranspose(cases, dtype, {3, 1, 5, 7}, {3, 0, 2, 1});
  for (const int64_t rows : {0, 3}) {
    cases.Add(ops::kSlice({1, 2, rows}), {in({2, 7, 5})}, {out({2, rows, 5})});
    cases.Add(ops::kPad({1, 2, 5 - rows}), {in({2, rows, 5})}, {out({2, 7, 5})});
    cases.Add(ops::kConcat({.axis = 1}), {in({4, 1}), in({4, rows}), in({4, 9})},
              {out({4, 10 + rows})});
    cases.Add(ops::kExpand({{2, rows, 19}}), {in({rows, 1})}, {out({2, rows, 19})});
    cases
        .Add(ops::kTakeMicroBatch({.axis = 1, .count = 3}), {in({2, 3 * rows, 5})},
             {out({2, rows, 5})})
        .micro_batch = 2;
    cases
        .Add(ops::kCollectMicroBatches({.axis = 1, .count = 3}), {in({2, rows, 5})},
             {in({2, 3 * rows, 5})})
        .micro_batch = 1;
    const ops::Diagonal repeated = {.axes = Shape{1, 0, 1, 2}};
    cases.Add(ops::kDiagonal(repeated), {in({rows, 2, rows, 5})}, {out({2, rows, 5})});
    cases.Add(ops::kDiagonalBackward(repeated), {in({2, rows, 5})}, {out({rows, 2, rows, 5})});
  }
  cases.Add(ops::kDiagonal({.axes = Shape{0, 0, 0}}), {in({4, 4, 4})}, {out({4})});
  cases.Add(ops::kDiagonalBackward({.axes = Shape{0, 0, 0}}), {in({4})}, {out({4, 4, 4})});
  cases.Add(ops::kExpand({{3, 5}}), {in({})}, {out({3, 5})});
  const std::vector<ops::Box> boxes = {{0, 1, {1, 2}, {0, 1}, {2, 3}},
                                       {1, 0, {0, 0}, {3, 0}, {1, 6}},
                                       {1, 1, {0, 4}, {0, 0}, {2, 1}},
                                       {0, 0, {0, 0}, {0, 0}, {0, 5}}};
  cases.Add(ops::kCopyBoxes({.boxes = boxes, .zero = true}), {in({3, 5}), in({2, 6})},
            {out({4, 6}), out({3, 4})});
  cases.Add(ops::kCopyBoxes({.boxes = boxes}), {in({3, 5}), in({2, 6})}, {in({4, 6}), in({3, 4})});
  cases.Add(ops::kCopyBoxes({.boxes = {ops::Box()}}), {in({})}, {out({})});
  cases.Add(ops::kCopyBoxes({.zero = true}), {}, {out({7})});
}

void AddBroadcasts(CaseList& cases, const ScalarFunction& function, DType dtype) {
  const std::vector<std::array<Shape, 3>> shapes = {
      {{{}, {}, {}}},
      {{{37}, {37}, {37}}},
      {{{3, 5, 19}, {19}, {3, 5, 19}}},
      {{{5, 1}, {2, 1, 33}, {2, 5, 33}}},
      {{{2, 3, 17}, {}, {2, 3, 17}}},
      {{{0, 4}, {1, 4}, {0, 4}}},
  };
  for (const auto& [first, others, y] : shapes) {
    std::vector<TestTensor> inputs;
    for (int input = 0; input < function.arity; ++input) {
      const Shape& shape = input == 0 ? first : others;
      if (function.selects() && input == 0) {
        inputs.push_back(cases.Values(shape, kBool));
      } else if (function.compares() && dtype != kBool) {
        inputs.push_back(cases.Integers(shape, dtype, -1, 2));  // Many are equal.
      } else {
        inputs.push_back(cases.Values(shape, dtype));
      }
    }
    cases.Add(function.handle(), inputs,
              {Output(function.arity == 1 ? first : y, function.compares() ? kBool : dtype)});
  }
}

// Every combination of awkward arguments, and then ranges of ordinary ones.
void AddAccuracy(CaseList& cases, const ScalarFunction& function) {
  const auto add = [&](std::vector<TestTensor> inputs, const Shape& shape, double slack) {
    if (function.selects()) inputs[0] = cases.Values(inputs[0].shape, kBool);
    const TestTensor y = Output(shape, function.compares() ? kBool : kF32);
    cases.Add(function.handle(), std::move(inputs), {y}).slack = slack;
  };
  std::vector<double> awkward = {kNotANumber, kInfinite, -kInfinite, 0.0,  -0.0, 1e-30, -1e-30,
                                 1e-4,        1,         -1,         88.5, 89,   -120,  3e38};
  for (int power = -120; function.arity == 1 && power <= 120; ++power) {
    awkward.insert(awkward.end(), {std::ldexp(1.3, power), std::ldexp(-1.3, power)});
  }
  // Gradients are of finite values.
  if (!function.is_backward) {
    std::vector<TestTensor> inputs;
    for (Shape shape = {std::ssize(awkward)}; inputs.size() < function.arity; shape.push_back(1)) {
      inputs.push_back(Tensor(shape, awkward));
    }
    add(inputs, Shape(function.arity, std::ssize(awkward)), 0);
  }
  for (const auto& [low, high] : {std::pair(-80, 80), {-6, 6}, {-1, 2}}) {
    std::vector<TestTensor> inputs;
    while (inputs.size() + 1 < function.arity) inputs.push_back(cases.Floats({1001}));
    inputs.push_back(cases.Floats({1001}, low, high));
    add(inputs, {1001}, function.slack);
  }
}

void AddScalarFunctions(CaseList& cases) {
  using enum ScalarFunction::DTypes;
  for (const ScalarFunction& function : ScalarFunctions()) {
    if (function.is_special) continue;
    AddAccuracy(cases, function);
    AddBroadcasts(cases, function, kF32);
    if (function.dtypes == kFloats) continue;
    for (const DType dtype : {kI32, kI64}) AddBroadcasts(cases, function, dtype);
    if (function.dtypes == kEquality || function.selects()) AddBroadcasts(cases, function, kBool);
  }
}

void AddAccumulate(CaseList& cases, DType dtype) {
  cases.Add(ops::kAccumulate, {cases.Values({37}, dtype)}, {Output({37}, dtype)});
  cases.Add(ops::kAccumulate, {cases.Values({37}, dtype)}, {cases.Values({37}, dtype)})
      .micro_batch = 2;
}

void AddOverflow(CaseList& cases, DType dtype) {
  const double half = dtype == kI32 ? 0x1p30 : 0x1p62;
  const TestTensor a = Tensor({3}, {half, -2 * half, half}, dtype);
  const TestTensor b = Tensor({3}, {half, half, -half}, dtype);
  for (const auto kind : {ops::kAdd, ops::kSub, ops::kMul})
    cases.Add(kind, {a, b}, {Output({3}, dtype)});
  cases.Add(ops::kNeg, {a}, {Output({3}, dtype)});
}

void AddConversions(CaseList& cases) {
  for (const DType to : {kF32, kI32, kI64, kBool}) {
    for (const DType from : {kF32, kI32, kI64, kBool}) {
      cases.Add(ops::kCast({to}), {cases.Values({21}, from)}, {Output({21}, to)});
    }
    cases.Add(ops::kCast({to}),
              {Tensor({9}, {kNotANumber, kInfinite, -kInfinite, 0x1p31, -3e9, 0x1p63, -1e19, -0.9,
                            -0.0})},
              {Output({9}, to)});
    cases.Add(ops::kCast({to}), {Tensor({3}, {0x1p32, -0x1p40, 0x1p31 - 1}, kI64)},
              {Output({3}, to)});
  }
  for (const DType dtype : {kF32, kBF16, kI32, kI64, kBool}) {
    cases.Add(ops::kConstant({{dtype, {3, 7}}, -3}), {}, {Output({3, 7}, dtype)});
  }
  cases.Add(ops::kConstant({{kF32, {0}}, 1}), {}, {Output({0})});
}

// What the cases that follow from the table would not find.
void AddHardArguments(CaseList& cases) {
  cases.Add(ops::kLog, {Tensor({2}, {1e-40, 0x1p-149})}, {Output({2})});
  cases.Add(ops::kPow, {cases.Floats({37}), Tensor({4, 1}, {2, 3, 1, -0.5})}, {Output({4, 37})});
  cases.Add(ops::kScale({.factor = -0.3}), {cases.Floats({37})}, {Output({37})});

  const auto gradient = [&](const Op& op, const TestTensor& saved) -> KernelCase& {
    return cases.Add(op, {cases.Floats(saved.shape), saved}, {Output(saved.shape)});
  };
  gradient(ops::kReluBackward, cases.Integers({77}, kF32, 0, 3));
  gradient(ops::kSiluBackward, cases.Floats({1001}, -100, 100));
  for (const auto& [gelu, backward] : {std::pair(ops::kGelu, ops::kGeluBackward),
                                       std::pair(ops::kTanhGelu, ops::kTanhGeluBackward)}) {
    cases.Add(gelu, {Tensor({4}, {kNotANumber, 0, 1e10, -1e10})}, {Output({4})}).slack = 0;
    gradient(backward, cases.Floats({99}, -100, 100));
  }
  // Far out in the tail, 1 + erf has no correct digits.
  cases.Add(ops::kGelu, {cases.Floats({1001}, -12, 0)}, {Output({1001})}).slack = 0;
  gradient(ops::kGeluBackward, cases.Floats({1001}, -12, -1)).slack = 0;
}

void AddDropout(CaseList& cases) {
  const ops::Dropout plain = {0.3, {.key = 99}};
  for (const TestTensor& x : {
           cases.Floats({}),
           cases.Floats({0, 3}),
           cases.Floats({kManyElements}),
           cases.Floats({3, 70}).Within({5, 151}, {1, 77}),
           cases.Floats({9, 1}).Within({9, 3}, {0, 2}),
           // The block counter carries into its high word.
           cases.Floats({200}).Within({int64_t{1} << 40}, {(int64_t{1} << 34) - 93}),
           Tensor({16}, std::vector<double>(16, kNotANumber)),
       }) {
    cases.Add(ops::kDropout(plain), {x}, {Output(x.shape).Within(x.logical_shape, x.start)}).step =
        (int64_t{1} << 32) + 5;
  }
  cases.Add(ops::kDropout({.rate = 0.0, .random = {.key = 1}}), {cases.Floats({37})},
            {Output({37})});
  for (const int64_t axis : {0, 1}) {
    cases
        .Add(ops::kDropout({plain.rate, InMicroBatches(axis)}),
             {cases.Floats({2, 3, 7}).Within({4, 5, 7}, {2, 1, 0})},
             {Output({2, 3, 7}).Within({4, 5, 7}, {2, 1, 0})})
        .micro_batch = 2;
  }
}

}  // namespace

void AddMovementCases(CaseList& cases) {
  for (const DType dtype : {kF32, kBF16, kI64, kBool}) AddMovements(cases, dtype);
  AddTranspose(cases, kF32, {}, {});
  AddTranspose(cases, kF32, {3, 0}, {1, 0});
  AddTranspose(cases, kF32, {229, 223}, {1, 0});
  AddTranspose(cases, kI32, {7, 67, 5, 23}, {0, 2, 1, 3});
  AddTranspose(cases, kF32, {2, 3, 2, 2, 3, 2, 2, 3}, {7, 5, 3, 1, 6, 4, 2, 0});
  cases.Add(ops::kPad({.axis = 1, .before = 3, .after = 1}), {cases.Floats({100, 499})},
            {Output({100, 503})});
}

void AddElementwiseCases(CaseList& cases) {
  for (const DType dtype : {kF32, kI32, kI64}) AddAccumulate(cases, dtype);
  for (const DType dtype : {kI32, kI64}) AddOverflow(cases, dtype);
  AddConversions(cases);
  AddScalarFunctions(cases);
  AddHardArguments(cases);
  AddDropout(cases);
  cases.Add(ops::kAdd, {cases.Floats({7, 71, 101}), cases.Floats({71, 1})}, {Output({7, 71, 101})});
  cases.Add(ops::kGelu, {cases.Floats({kManyElements})}, {Output({kManyElements})});
  cases.Add(ops::kCast({kI32}), {cases.Floats({kManyElements})}, {Output({kManyElements}, kI32)});
}

}  // namespace troupe
