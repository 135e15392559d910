// Cases for the kinds that move data or work element by element.

#include <array>

#include "tests/runtime/kernels/case_list.h"

namespace troupe {
namespace {

using enum DType;

void AddTranspose(CaseList& cases, DType dtype, const Shape& shape, const Shape& permutation) {
  Shape result;
  for (const int64_t axis : permutation) result.push_back(shape[axis]);
  cases.Add("transpose", {cases.Values(shape, dtype)}, {Output(result, dtype)},
            {{"perm", permutation}});
}

void AddMovements(CaseList& cases, DType dtype) {
  const auto in = [&](const Shape& shape) { return cases.Values(shape, dtype); };
  const auto out = [&](const Shape& shape) { return Output(shape, dtype); };
  AddTranspose(cases, dtype, {2, 5, 3, 8}, {0, 2, 1, 3});
  AddTranspose(cases, dtype, {3, 1, 5, 7}, {3, 0, 2, 1});
  for (const int64_t rows : {0, 3}) {
    const Attributes middle = {{"axis", 1}, {"start", 2}};
    cases.Add("slice", {in({2, 7, 5})}, {out({2, rows, 5})}, middle);
    cases.Add("pad", {in({2, rows, 5})}, {out({2, 7, 5})}, middle);
    cases.Add("concat", {in({4, 1}), in({4, rows}), in({4, 9})}, {out({4, 10 + rows})},
              {{"axis", 1}});
    cases.Add("expand", {in({rows, 1})}, {out({2, rows, 19})});
    cases.Add("take_micro_batch", {in({2, 3 * rows, 5})}, {out({2, rows, 5})}, {{"axis", 1}})
        .micro_batch = 2;
    cases.Add("collect_micro_batches", {in({2, rows, 5})}, {in({2, 3 * rows, 5})}, {{"axis", 1}})
        .micro_batch = 1;
    const Attributes repeated = {{"axes", Shape{1, 0, 1, 2}}};
    cases.Add("diagonal", {in({rows, 2, rows, 5})}, {out({2, rows, 5})}, repeated);
    cases.Add("diagonal_backward", {in({2, rows, 5})}, {out({rows, 2, rows, 5})}, repeated);
  }
  cases.Add("diagonal", {in({4, 4, 4})}, {out({4})}, {{"axes", Shape{0, 0, 0}}});
  cases.Add("diagonal_backward", {in({4})}, {out({4, 4, 4})}, {{"axes", Shape{0, 0, 0}}});
  cases.Add("expand", {in({})}, {out({3, 5})});
  const Shape boxes = {0, 1, 1, 2, 0, 1, 2, 3,  //
                       1, 0, 0, 0, 3, 0, 1, 6,  //
                       1, 1, 0, 4, 0, 0, 2, 1,  //
                       0, 0, 0, 0, 0, 0, 0, 5};
  cases.Add("copy_boxes", {in({3, 5}), in({2, 6})}, {out({4, 6}), out({3, 4})},
            {{"boxes", boxes}, {"zero", 1}});
  cases.Add("copy_boxes", {in({3, 5}), in({2, 6})}, {in({4, 6}), in({3, 4})}, {{"boxes", boxes}});
  cases.Add("copy_boxes", {in({})}, {out({})}, {{"boxes", Shape{0, 0}}});
  cases.Add("copy_boxes", {}, {out({7})}, {{"zero", 1}});
}

void AddBinary(CaseList& cases, DType dtype) {
  const std::vector<std::array<Shape, 3>> shapes = {
      {{{}, {}, {}}},
      {{{37}, {37}, {37}}},
      {{{3, 5, 19}, {19}, {3, 5, 19}}},
      {{{5, 1}, {2, 1, 33}, {2, 5, 33}}},
      {{{2, 3, 17}, {}, {2, 3, 17}}},
      {{{0, 4}, {1, 4}, {0, 4}}},
  };
  for (const auto& [a, b, y] : shapes) {
    const std::vector<TestTensor> inputs = {cases.Values(a, dtype), cases.Values(b, dtype)};
    for (const char* kind : {"add", "sub", "mul"}) cases.Add(kind, inputs, {Output(y, dtype)});
    if (dtype == kF32) {
      for (const char* kind : {"div", "pow"}) cases.Add(kind, inputs, {Output(y)});
    }
    const std::vector<TestTensor> tied = {cases.Integers(a, dtype, -1, 2),
                                          cases.Integers(b, dtype, -1, 2)};
    for (const char* kind : {"less", "equal"}) cases.Add(kind, tied, {Output(y, kBool)});
  }
  cases.Add("neg", {cases.Values({37}, dtype)}, {Output({37}, dtype)});
  cases.Add("accumulate", {cases.Values({37}, dtype)}, {Output({37}, dtype)});
  cases.Add("accumulate", {cases.Values({37}, dtype)}, {cases.Values({37}, dtype)}).micro_batch = 2;
}

void AddOverflow(CaseList& cases, DType dtype) {
  const double half = dtype == kI32 ? 0x1p30 : 0x1p62;
  const TestTensor a = Tensor({3}, {half, -2 * half, half}, dtype);
  const TestTensor b = Tensor({3}, {half, half, -half}, dtype);
  for (const char* kind : {"add", "sub", "mul"}) cases.Add(kind, {a, b}, {Output({3}, dtype)});
  cases.Add("neg", {a}, {Output({3}, dtype)});
}

void AddConversions(CaseList& cases) {
  for (const DType to : {kF32, kI32, kI64, kBool}) {
    for (const DType from : {kF32, kI32, kI64, kBool}) {
      cases.Add("cast", {cases.Values({21}, from)}, {Output({21}, to)});
    }
    cases.Add("cast",
              {Tensor({9}, {kNotANumber, kInfinite, -kInfinite, 0x1p31, -3e9, 0x1p63, -1e19, -0.9,
                            -0.0})},
              {Output({9}, to)});
    cases.Add("cast", {Tensor({3}, {0x1p32, -0x1p40, 0x1p31 - 1}, kI64)}, {Output({3}, to)});
  }
  for (const DType dtype : {kF32, kBF16, kI32, kI64, kBool}) {
    cases.Add("constant", {}, {Output({3, 7}, dtype)}, {{"value", -3.0}});
  }
  cases.Add("constant", {}, {Output({0})}, {{"value", 1.0}});
}

void AddFunctions(CaseList& cases) {
  const TestTensor special = Tensor({14}, {kNotANumber, kInfinite, -kInfinite, 0.0, -0.0, 1e-30,
                                           -1e-30, 1e-4, 1, -1, 88.5, 89, -120, 3e38});
  for (const std::string kind :
       {"relu", "silu", "tanh", "sigmoid", "exp", "log", "sqrt", "rsqrt", "sin", "cos"}) {
    for (const TestTensor& x :
         {special, cases.Floats({0}), cases.Floats({1001}, -80, 80), cases.Floats({1001}, -1, 2)}) {
      // A logarithm near 1 is small, and only its absolute error is.
      cases.Add(kind, {x}, {Output(x.shape)}).slack = kind == "log" ? 1e-7 : 0;
    }
  }
  cases.Add("log", {Tensor({2}, {1e-40, 0x1p-149})}, {Output({2})});
  for (const char* kind : {"add", "mul", "div", "pow"}) {
    cases.Add(kind, {Tensor({14, 1}, special.values), special}, {Output({14, 14})}).slack = 0;
  }
  for (const char* kind : {"less", "equal"}) {
    cases.Add(kind, {Tensor({14, 1}, special.values), special}, {Output({14, 14}, kBool)});
  }
  cases.Add("pow", {cases.Floats({37}), Tensor({4, 1}, {2, 3, 1, -0.5})}, {Output({4, 37})});
  cases.Add("scale", {cases.Floats({37})}, {Output({37})}, {{"factor", -0.3}});

  const auto gradient = [&](const char* kind, const TestTensor& saved,
                            const Attributes& attributes = {}) -> KernelCase& {
    return cases.Add(kind, {cases.Floats(saved.shape), saved}, {Output(saved.shape)}, attributes);
  };
  gradient("relu_backward", cases.Integers({77}, kF32, 0, 3));
  gradient("tanh_backward", cases.Floats({77}, -1, 1));
  gradient("sigmoid_backward", cases.Floats({77}, 0, 1));
  gradient("silu_backward", cases.Floats({1001}, -100, 100));
  gradient("silu_backward", cases.Floats({1001}, -5, 5));
  for (const int tanh : {0, 1}) {
    const Attributes form = {{"tanh", tanh}};
    cases.Add("gelu", {cases.Floats({1001}, -6, 6)}, {Output({1001})}, form);
    cases.Add("gelu", {Tensor({4}, {kNotANumber, 0, 1e10, -1e10})}, {Output({4})}, form).slack = 0;
    gradient("gelu_backward", cases.Floats({1001}, -6, 6), form);
    gradient("gelu_backward", cases.Floats({99}, -100, 100), form);
  }
  // Far out in the tail, 1 + erf has no correct digits.
  cases.Add("gelu", {cases.Floats({1001}, -12, 0)}, {Output({1001})}).slack = 0;
  gradient("gelu_backward", cases.Floats({1001}, -12, -1)).slack = 0;
}

void AddDropout(CaseList& cases) {
  const Attributes plain = {{"rate", 0.3}, {"key", 99}};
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
    cases.Add("dropout", {x}, {Output(x.shape).Within(x.logical_shape, x.start)}, plain).step =
        (int64_t{1} << 32) + 5;
  }
  cases.Add("dropout", {cases.Floats({37})}, {Output({37})}, {{"rate", 0.0}, {"key", 1}});
  for (const int64_t axis : {0, 1}) {
    cases
        .Add("dropout", {cases.Floats({2, 3, 7}).Within({4, 5, 7}, {2, 1, 0})},
             {Output({2, 3, 7}).Within({4, 5, 7}, {2, 1, 0})}, WithRandomness(plain, axis))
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
  cases.Add("pad", {cases.Floats({100, 499})}, {Output({100, 503})}, {{"axis", 1}, {"start", 3}});
}

void AddElementwiseCases(CaseList& cases) {
  for (const DType dtype : {kF32, kI32, kI64}) AddBinary(cases, dtype);
  for (const DType dtype : {kI32, kI64}) AddOverflow(cases, dtype);
  AddConversions(cases);
  AddFunctions(cases);
  AddDropout(cases);
  cases.Add("add", {cases.Floats({7, 71, 101}), cases.Floats({71, 1})}, {Output({7, 71, 101})});
  cases.Add("gelu", {cases.Floats({kManyElements})}, {Output({kManyElements})});
  cases.Add("cast", {cases.Floats({kManyElements})}, {Output({kManyElements}, kI32)});
}

}  // namespace troupe
