// Cases for the kinds that index, choose or scan.

#include <array>

#include "tests/runtime/kernels/case_list.h"

namespace troupe {
namespace {

using enum DType;

void AddWindows(CaseList& cases, DType dtype, DType index_dtype) {
  const Attributes middle = {{"axis", 1}};
  const auto add = [&](const Shape& whole, const Shape& part, double position) {
    const TestTensor x = cases.Values(whole, dtype);
    const TestTensor start = Tensor({}, {position}, index_dtype);
    cases.Add("dynamic_slice", {x, start}, {Output(part, dtype)}, middle);
    cases.Add("dynamic_update", {x, cases.Values(part, dtype), start}, {Output(whole, dtype)},
              middle);
  };
  for (const double position : {0, 4, 5, -1}) add({2, 7, 5}, {2, 3, 5}, position);
  add({3, 9}, {3, 1}, 8);
  add({0, 7, 5}, {0, 3, 5}, 1);
  add({2, 7}, {2, 0}, 7);
}

void AddGather(CaseList& cases, const TestTensor& x, const TestTensor& indices, int64_t axis) {
  cases.Add("gather", {x, indices}, {Output(indices.shape, x.dtype)}, {{"axis", axis}});
  if (x.dtype != kF32) return;
  cases.Add("gather_backward", {cases.Floats(indices.shape), indices}, {Output(x.shape)},
            {{"axis", axis}});
}

void AddGathers(CaseList& cases, DType dtype, DType index_dtype) {
  for (const int64_t axis : {0, 1, 2}) {
    const TestTensor x = cases.Values({3, 4, 5}, dtype);
    for (const int64_t length : {0, 9}) {
      Shape shape = x.shape;
      shape[axis] = length;
      AddGather(cases, x, cases.Integers(shape, index_dtype, 0, x.shape[axis]), axis);
    }
  }
  for (const double bad : {-1, 4}) {
    AddGather(cases, cases.Values({4}, dtype), Tensor({3}, {1, bad, 3}, index_dtype), 0);
  }
}

void AddChoices(CaseList& cases, DType dtype) {
  const std::vector<std::array<Shape, 4>> forms = {
      {{{}, {}, {}, {}}},
      {{{37}, {37}, {37}, {37}}},
      {{{5, 19}, {3, 5, 19}, {}, {3, 5, 19}}},
      {{{2, 1, 1}, {5, 1}, {33}, {2, 5, 33}}},
      {{{0, 4}, {4}, {1, 1}, {0, 4}}},
  };
  for (const auto& [condition, a, b, y] : forms) {
    cases.Add("where",
              {cases.Values(condition, kBool), cases.Values(a, dtype), cases.Values(b, dtype)},
              {Output(y, dtype)});
  }
}

void AddScans(CaseList& cases, const TestTensor& x, int64_t axis) {
  Shape kept = x.shape;
  kept[axis] = 1;
  cases.Add("argmax", {x}, {Output(kept, kI64)}, {{"axis", axis}});
  for (const int reverse : {0, 1}) {
    cases.Add("cumsum", {x}, {Output(x.shape, x.dtype)}, {{"axis", axis}, {"reverse", reverse}});
  }
}

void AddSamples(CaseList& cases) {
  const auto add = [&](const TestTensor& logits, const Attributes& attributes) -> KernelCase& {
    Shape rows = logits.shape;
    rows.back() = 1;
    KernelCase& test = cases.Add("sample", {logits}, {Output(rows, kI64)}, attributes);
    test.step = 9;
    return test;
  };
  for (const int top_k : {0, 1, 5, 65, 99}) {
    const Attributes settings = {{"temperature", 0.8}, {"top_k", top_k}, {"key", 17}};
    add(cases.Floats({41, 65}), settings);
    add(cases.Floats({9, 65}, -9, -7), settings);
    add(cases.Integers({9, 65}, kF32, -4, 4), settings);  // Ties at the cut.
    add(cases.Floats({0, 65}), settings);
    add(cases.Floats({2, 3, 65}).Within({5, 3, 65}, {3, 0, 0}), WithRandomness(settings, 0))
        .micro_batch = 2;
  }
  const Attributes hot = {{"temperature", 5.0}, {"top_k", 40}, {"key", 3}};
  add(cases.Floats({3, 5003}), hot);
  add(Tensor({2, 3}, {-kInfinite, -9, -kInfinite, 1, -kInfinite, kInfinite}), hot);
}

}  // namespace

void AddIndexingCases(CaseList& cases) {
  for (const auto [dtype, index_dtype] :
       {std::array{kF32, kI64}, {kBF16, kI32}, {kI64, kI32}, {kBool, kI64}}) {
    AddWindows(cases, dtype, index_dtype);
    AddGathers(cases, dtype, index_dtype);
    AddChoices(cases, dtype);
  }
  AddGather(cases, cases.Floats({251, 13}), cases.Integers({251, 199}, kI32, 0, 13), 1);
  cases.Add("where",
            {cases.Values({kManyElements}, kBool), cases.Floats({kManyElements}),
             Tensor({}, {kNotANumber})},
            {Output({kManyElements})});

  for (const DType dtype : {kF32, kI32, kI64}) {
    const Attributes range = {{"start", 7.0}, {"step", dtype == kF32 ? 0.3 : -3.0}};
    cases.Add("arange", {}, {Output({37}, dtype).Within({99}, {50})}, range);
    cases.Add("arange", {}, {Output({0}, dtype)}, range);
    for (const int64_t axis : {0, 1, 2}) {
      AddScans(cases, cases.Integers({3, 70, 5}, dtype, -5, 5), axis);
    }
    AddScans(cases, cases.Values({0, 5}, dtype), 1);
  }
  AddScans(cases, cases.Floats({5, 10'007}), 1);
  cases.Add("argmax",
            {Tensor({3, 3}, {1, kNotANumber, kNotANumber, kNotANumber, kInfinite, 1,  //
                             -kInfinite, -kInfinite, -kInfinite})},
            {Output({3, 1}, kI64)}, {{"axis", 1}});
  cases.Add("cumsum", {Tensor({3}, {0x1p30, 0x1p30, 5}, kI32)}, {Output({3}, kI32)}, {{"axis", 0}});
  AddSamples(cases);
}

}  // namespace troupe
