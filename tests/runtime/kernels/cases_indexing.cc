// Cases for the kinds that index, choose or scan.

#include <array>

#include "job/kinds/elementwise.h"
#include "job/kinds/indexing.h"
#include "job/kinds/products.h"
#include "job/kinds/reductions.h"
#include "job/kinds/sources.h"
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
  const TestTensor part = cases.Values(indices.shape, x.dtype);
  cases.Add(ops::kScatter({axis, x.shape[axis]}), {part, indices}, {Output(x.shape, x.dtype)});
  if (x.dtype == kBF16 || x.dtype == kBool) return;
  cases.Add(ops::kGatherBackward({axis, x.shape[axis]}), {part, indices},
            {Output(x.shape, x.dtype)});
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

void AddSorts(CaseList& cases) {
  const TestTensor special = Tensor({2, 4}, {kNotANumber, 1, kNotANumber, -kInfinite,  //
                                             0.0, kInfinite, -0.0, 0.0});
  for (const TestTensor& x :
       {special, cases.Integers({3, 5, 70}, kI32, -4, 4), cases.Integers({9}, kI64, -4, 4),
        cases.Floats({0, 4}), cases.Floats({131, 67})}) {
    for (const int64_t count : {int64_t{0}, int64_t{2}, x.shape.back()}) {
      Shape shape = x.shape;
      shape.back() = count;
      for (const bool descending : {false, true})
        cases.Add(ops::kArgsort({count, descending}), {x}, {Output(shape, kI64)});
    }
  }
}

void AddDivisions(CaseList& cases) {
  for (const DType dtype : {kI32, kI64}) {
    const TestTensor a = cases.Integers({1031}, dtype, -50, 50);
    for (const TestTensor& b :
         {cases.Integers({1031}, dtype, 1, 9), cases.Integers({1031}, dtype, -9, 0),
          cases.Integers({1031}, dtype, -2, 3)}) {
      cases.Add(ops::kFloorDivide, {a, b}, {Output({1031}, dtype)});
    }
  }
  cases.Add(ops::kFloorDivide, {Tensor({1}, {-0x1p31}, kI32), Tensor({1}, {-1}, kI32)},
            {Output({1}, kI32)});
}

void AddSources(CaseList& cases) {
  cases.Add(ops::kLiteral({{kI32, {3}}, {(int64_t{7} << 32U) + 5, 9}}), {}, {Output({3}, kI32)});
  cases.Add(ops::kLiteral({{kI32, {0}}, {}}), {}, {Output({0}, kI32)});
  cases.Add(ops::kUniform({{kManyElements}, {.key = 5}}), {}, {Output({kManyElements})}).step = 3;
  cases.Add(ops::kUniform({{5, 9}, InMicroBatches(0)}), {}, {Output({2, 3}).Within({5, 9}, {1, 5})})
      .micro_batch = 2;
}

// The weights are the experts from `first` on, of 6.
void AddRouted(CaseList& cases, const TestTensor& ids, int64_t depth, int64_t columns,
               int64_t first, int64_t experts) {
  const auto rows_of = [&](int64_t width) {
    Shape shape = ids.shape;
    shape.push_back(width);
    return shape;
  };
  const auto shard = [&](const TestTensor& weights) {
    return weights.Within({6, weights.shape[1], weights.shape[2]}, {first, 0, 0});
  };
  const TestTensor x = cases.Floats(rows_of(depth));
  cases.Add(ops::kRoutedMatmul({6, false}),
            {x, shard(cases.Floats({experts, depth, columns})), ids}, {Output(rows_of(columns))});
  cases.Add(ops::kRoutedMatmul({6, true}), {x, shard(cases.Floats({experts, columns, depth})), ids},
            {Output(rows_of(columns))});
  cases.Add(ops::kRoutedMatmulBackwardWeight({6}), {x, cases.Floats(rows_of(columns)), ids},
            {shard(Output({experts, depth, columns}))});
}

void AddRoutedCases(CaseList& cases) {
  AddRouted(cases, cases.Integers({3, 50, 2}, kI64, 0, 6), 70, 67, 0, 6);
  AddRouted(cases, cases.Integers({301}, kI32, 2, 4), 5, 3, 0, 6);  // Most experts get nothing.
  AddRouted(cases, cases.Integers({40}, kI32, 0, 6), 9, 4, 2, 3);
  AddRouted(cases, cases.Integers({40}, kI32, 0, 6), 9, 4, 6, 0);
  AddRouted(cases, cases.Integers({7}, kI64, 0, 6), 0, 4, 0, 6);
  AddRouted(cases, cases.Integers({0}, kI64, 0, 6), 3, 4, 0, 6);
  AddRouted(cases, Tensor({3}, {1, 6, -1}, kI64), 3, 4, 0, 6);
  // More rows for one expert than the CPU's workspace holds.
  AddRouted(cases, cases.Integers({1100}, kI64, 1, 2), 1500, 1, 1, 1);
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
  AddSorts(cases);
  AddDivisions(cases);
  AddSources(cases);
  AddRoutedCases(cases);
}

}  // namespace troupe
