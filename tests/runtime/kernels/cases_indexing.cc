// Cases for the kinds that index, choose or scan.

#include <array>

#include "job/kinds/elementwise.h"
#include "job/kinds/indexing.h"
#include "job/kinds/reductions.h"
#include "tests/runtime/kernels/case_list.h"

namespace troupe {
namespace {

using enum DType;

void AddWindows(CaseList& cases, DType dtype, DType index_dtype) {
  const auto add = [&](const Shape& whole, const Shape& part, double position) {
    const TestTensor x = cases.Values(whole, dtype);
    const TestTensor start = Tensor({}, {position}, index_dtype);
    cases.Add(ops::kDynamicSlice({.axis = 1, .size = part[1]}), {x, start}, {Output(part, dtype)});
    cases.Add(ops::kDynamicUpdate({.axis = 1, .size = part[1]}),
              {x, cases.Values(part, dtype), start}, {Output(whole, dtype)});
  };
  for (const double position : {0, 4, 5, -1}) add({2, 7, 5}, {2, 3, 5}, position);
  add({3, 9}, {3, 1}, 8);
  add({0, 7, 5}, {0, 3, 5}, 1);
  add({2, 7}, {2, 0}, 7);
}

void AddGather(CaseList& cases, const TestTensor& x, const TestTensor& indices, int64_t axis) {
  cases.Add(ops::kGather({axis, x.shape[axis]}), {x, indices}, {Output(indices.shape, x.dtype)});
  if (x.dtype != kF32) return;
  cases.Add(ops::kGatherBackward({axis, x.shape[axis]}), {cases.Floats(indices.shape), indices},
            {Output(x.shape)});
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
    cases.Add(ops::kWhere,
              {cases.Values(condition, kBool), cases.Values(a, dtype), cases.Values(b, dtype)},
              {Output(y, dtype)});
  }
}

void AddScans(CaseList& cases, const TestTensor& x, int64_t axis) {
  Shape kept = x.shape;
  kept[axis] = 1;
  cases.Add(ops::kArgmax({.axis = axis}), {x}, {Output(kept, kI64)});
  for (const bool reverse : {false, true}) {
    cases.Add(ops::kCumsum({.axis = axis, .reverse = reverse}), {x}, {Output(x.shape, x.dtype)});
  }
}

void AddSamples(CaseList& cases) {
  const auto add = [&](const TestTensor& logits, const ops::Sample& attributes) -> KernelCase& {
    Shape rows = logits.shape;
    rows.back() = 1;
    KernelCase& test = cases.Add(ops::kSample(attributes), {logits}, {Output(rows, kI64)});
    test.step = 9;
    return test;
  };
  for (const int top_k : {0, 1, 5, 65, 99}) {
    const ops::Sample settings = {.temperature = 0.8, .top_k = top_k, .random = {.key = 17}};
    add(cases.Floats({41, 65}), settings);
    add(cases.Floats({9, 65}, -9, -7), settings);
    add(cases.Integers({9, 65}, kF32, -4, 4), settings);  // Ties at the cut.
    add(cases.Floats({0, 65}), settings);
    add(cases.Floats({2, 3, 65}).Within({5, 3, 65}, {3, 0, 0}),
        {settings.temperature, top_k, InMicroBatches(0)})
        .micro_batch = 2;
  }
  const ops::Sample hot = {.temperature = 5.0, .top_k = 40, .random = {.key = 3}};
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
  cases.Add(ops::kWhere,
            {cases.Values({kManyElements}, kBool), cases.Floats({kManyElements}),
             Tensor({}, {kNotANumber})},
            {Output({kManyElements})});

  for (const DType dtype : {kF32, kI32, kI64}) {
    const double step = dtype == kF32 ? 0.3 : -3;
    cases.Add(ops::kArange({dtype, 99, 7, step}), {}, {Output({37}, dtype).Within({99}, {50})});
    cases.Add(ops::kArange({dtype, 0, 7, step}), {}, {Output({0}, dtype)});
    for (const int64_t axis : {0, 1, 2}) {
      AddScans(cases, cases.Integers({3, 70, 5}, dtype, -5, 5), axis);
    }
    AddScans(cases, cases.Values({0, 5}, dtype), 1);
  }
  AddScans(cases, cases.Floats({5, 10'007}), 1);
  cases.Add(ops::kArgmax({.axis = 1}),
            {Tensor({3, 3}, {1, kNotANumber, kNotANumber, kNotANumber, kInfinite, 1,  //
                             -kInfinite, -kInfinite, -kInfinite})},
            {Output({3, 1}, kI64)});
  cases.Add(ops::kCumsum({.axis = 0}), {Tensor({3}, {0x1p30, 0x1p30, 5}, kI32)},
            {Output({3}, kI32)});
  AddSamples(cases);
}

}  // namespace troupe
