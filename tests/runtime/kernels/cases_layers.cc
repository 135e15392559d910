// Cases for reductions and layers.

#include <array>

#include "job/kinds/indexing.h"
#include "job/kinds/layers.h"
#include "job/kinds/products.h"
#include "job/kinds/reductions.h"
#include "tests/runtime/kernels/case_list.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe {
namespace {

using enum DType;

void AddReduction(CaseList& cases, ops::Kind<ops::Reduce> kind, const TestTensor& x,
                  const Shape& axes) {
  Shape result = x.shape;
  for (const int64_t axis : axes) result[axis] = 1;
  cases.Add(kind({.axes = axes}), {x}, {Output(result, x.dtype)});
}

// The shapes are those before transposing.
void AddMatmul(CaseList& cases, const std::array<Shape, 3>& shapes, bool transpose_a,
               bool transpose_b) {
  auto [a, b, y] = shapes;
  if (transpose_a) std::swap(a.back(), a[a.size() - 2]);
  if (transpose_b) std::swap(b.back(), b[b.size() - 2]);
  cases.Add(ops::kMatmul({.transpose_a = transpose_a,
                          .transpose_b = transpose_b,
                          .leading_axes = Shape(y.begin(), y.end() - 2)}),
            {cases.Floats(a), cases.Floats(b)}, {Output(y)});
}

void AddMatmuls(CaseList& cases) {
  const std::vector<std::array<Shape, 3>> forms = {
      {{{1, 1}, {1, 1}, {1, 1}}},
      {{{67, 35}, {35, 81}, {67, 81}}},
      {{{2, 3, 5, 7}, {7, 4}, {2, 3, 5, 4}}},
      {{{5, 7}, {3, 7, 4}, {3, 5, 4}}},
      {{{2, 3, 5, 7}, {2, 3, 7, 4}, {2, 3, 5, 4}}},
      {{{2, 1, 5, 7}, {3, 7, 1}, {2, 3, 5, 1}}},
      {{{4, 1, 1, 7}, {3, 7, 4}, {4, 3, 1, 4}}},
      // Summed leading axes: all, the outer, the inner, and one that only one input has.
      {{{2, 3, 5, 7}, {2, 3, 7, 4}, {5, 4}}},
      {{{2, 3, 5, 7}, {2, 3, 7, 4}, {3, 5, 4}}},
      {{{2, 3, 5, 7}, {2, 3, 7, 4}, {2, 1, 5, 4}}},
      {{{2, 3, 4, 5, 7}, {2, 1, 4, 7, 4}, {2, 1, 4, 5, 4}}},
      // Empty shards.
      {{{5, 0}, {0, 4}, {5, 4}}},
      {{{0, 7}, {7, 4}, {0, 4}}},
      {{{0, 5, 7}, {0, 7, 4}, {5, 4}}},
  };
  for (const auto& shapes : forms) {
    for (const bool transpose_a : {false, true}) {
      for (const bool transpose_b : {false, true})
        AddMatmul(cases, shapes, transpose_a, transpose_b);
    }
  }
  // A weight's gradient over many rows.
  AddMatmul(cases, {{{4, 33, 1500}, {4, 1500, 17}, {33, 17}}}, true, false);
}

void AddContractions(CaseList& cases) {
  const auto join = [](Shape first, const Shape& second, const Shape& third, bool swapped = false) {
    for (const Shape& group : {!swapped ? second : third, !swapped ? third : second}) {
      first.insert(first.end(), group.begin(), group.end());
    }
    return first;
  };
  const std::vector<std::array<Shape, 4>> forms = {
      {{{}, {}, {}, {}}},     {{{2, 3}, {4, 2}, {3, 5}, {7}}}, {{{}, {5}, {}, {2, 3}}},
      {{{3}, {}, {19}, {}}},  {{{}, {}, {2, 3, 2}, {4, 5}}},   {{{2}, {3}, {0, 2}, {4}}},
      {{{0}, {3}, {2}, {4}}},
  };
  for (const auto& [batch, rows, depth, columns] : forms) {
    for (const bool transpose_a : {false, true}) {
      for (const bool transpose_b : {false, true}) {
        cases.Add(ops::kContract({.batch_axes = std::ssize(batch),
                                  .depth_axes = std::ssize(depth),
                                  .transpose_a = transpose_a,
                                  .transpose_b = transpose_b}),
                  {cases.Floats(join(batch, rows, depth, transpose_a)),
                   cases.Floats(join(batch, depth, columns, transpose_b))},
                  {Output(join(batch, rows, columns))});
      }
    }
  }
}

void AddRotaries(CaseList& cases) {
  for (const bool interleaved : {false, true}) {
    for (const Shape& x : {Shape{2, 3, 5, 6}, {3, 2, 31, 134}, {0, 2, 3, 4}, {2, 0, 3, 4}}) {
      const ops::Rotary settings = {.base = 1e4, .interleaved = interleaved};
      cases.Add(ops::kRotary(settings), {cases.Floats(x), cases.Integers({x[2]}, kI32, 0, 100'000)},
                {Output(x)});
      cases.Add(ops::kRotary({.base = 1e4, .interleaved = interleaved, .inverse = true}),
                {cases.Floats(x), cases.Integers({x[0], x[2]}, kI64, -9, 99)}, {Output(x)});
    }
  }
}

void AddSoftmax(CaseList& cases, const TestTensor& x, int64_t axis) {
  const KernelCase forward =
      RunReference(cases.Add(ops::kSoftmax({.axis = axis}), {x}, {Output(x.shape)}));
  cases.Add(ops::kSoftmaxBackward({axis}), {cases.Floats(x.shape), forward.outputs[0]},
            {Output(x.shape)});
}

// `parameters` is 2 with a bias, and 1 without.
void AddNorm(CaseList& cases, ops::Kind<ops::Norm> kind, const TestTensor& x, int parameters) {
  const Shape rows(x.shape.begin(), x.shape.end() - 1);
  const Shape width = {x.shape.back()};
  std::vector<TestTensor> inputs = {x};
  std::vector<TestTensor> gradients = {Output(x.shape)};
  for (int i = 0; i < parameters; ++i) {
    inputs.push_back(cases.Floats(width));
    gradients.push_back(Output(width));
  }
  std::vector<TestTensor> outputs = {Output(x.shape), Output(rows)};
  if (kind == ops::kLayerNorm) outputs.push_back(Output(rows));
  const int third = parameters == 2 ? 2 : -1;
  const KernelCase forward =
      RunReference(cases.Add(kind({.eps = 1e-3, .bias = {third}}), inputs, outputs));
  std::vector<TestTensor> saved = {cases.Floats(x.shape), x, inputs[1]};
  saved.insert(saved.end(), forward.outputs.begin() + 1, forward.outputs.end());
  const auto backward = kind == ops::kLayerNorm ? ops::kLayerNormBackward : ops::kRmsNormBackward;
  cases.Add(backward({.dbias = {third}}), saved, gradients);
}

void AddEmbedding(CaseList& cases, const TestTensor& table, const TestTensor& ids) {
  Shape result = ids.shape;
  result.push_back(table.shape[1]);
  cases.Add(ops::kEmbedding({table.logical_shape[0]}), {table, ids}, {Output(result)});
  cases.Add(ops::kEmbeddingBackward({table.logical_shape[0]}), {cases.Floats(result), ids},
            {Output(table.shape).Within(table.logical_shape, table.start)});
}

void AddEmbeddings(CaseList& cases) {
  for (const DType dtype : {kI32, kI64}) {
    const TestTensor ids = cases.Integers({3, 11}, dtype, 0, 13);
    AddEmbedding(cases, cases.Floats({13, 19}), ids);
    AddEmbedding(cases, cases.Floats({4, 3}).Within({13, 19}, {5, 8}), ids);
    AddEmbedding(cases, cases.Floats({0, 19}).Within({13, 19}, {13, 0}), ids);
    AddEmbedding(cases, cases.Floats({13, 19}), cases.Integers({0}, dtype, 0, 1));
    AddEmbedding(cases, cases.Floats({13, 5}), Tensor({3}, {2, 13, 12}, dtype));
    AddEmbedding(cases, cases.Floats({13, 5}), Tensor({3}, {2, -1, 12}, dtype));
  }
  for (const int padding_index : {0, 6}) {
    cases.Add(ops::kEmbeddingBackward({.rows = 13, .padding_index = padding_index}),
              {cases.Floats({5, 3}), Tensor({5}, {6, 5, 0, 6, 7}, kI64)},
              {Output({4, 3}).Within({13, 3}, {5, 0})});
  }
  AddEmbedding(cases, cases.Floats({401, 130}), cases.Integers({389}, kI32, 0, 401));
  AddEmbedding(cases, cases.Floats({3, 5}), Tensor({2}, {0x1p32 + 1, 1}, kI64));
  cases
      .Add(ops::kEmbedding({.rows = 3}), {cases.Floats({3, 5}), Tensor({1}, {9}, kI32)},
           {Output({1, 5})})
      .fault = {3, 4};
}

void AddAttention(CaseList& cases, const TestTensor& q, int64_t groups, int64_t keys,
                  int64_t value_width, ops::Attention attributes,
                  const std::vector<TestTensor>& masks = {}) {
  // The masks, the bias and the sinks are the inputs from `first`.
  const auto with_masks = [&](int first) {
    for (const TestTensor& mask : masks) {
      if (mask.dtype == kF32) {
        (mask.shape.size() == 1 ? attributes.sinks : attributes.bias).index = first++;
      } else {
        (mask.dtype == kBool ? attributes.key_mask : attributes.segment_ids).index = first++;
      }
    }
    return attributes;
  };
  const auto shard_of_keys = [&](int64_t width) {
    return cases.Floats({q.shape[0], groups, keys, width});
  };
  const TestTensor k = shard_of_keys(q.shape[3]);
  const TestTensor v = shard_of_keys(value_width);
  const Shape rows(q.shape.begin(), q.shape.end() - 1);
  const Shape result = {rows[0], rows[1], rows[2], value_width};
  const auto place = [&](KernelCase& test) -> KernelCase& {
    test.inputs.insert(test.inputs.end(), masks.begin(), masks.end());
    test.step = 11;
    test.micro_batch = attributes.random.micro_batches > 1 ? 1 : 0;
    test.slack = 2e-5;  // A score's rounding error becomes a weight's relative error.
    return test;
  };
  const KernelCase forward = RunReference(
      place(cases.Add(ops::kAttention(with_masks(3)), {q, k, v}, {Output(result), Output(rows)})));
  // Sinks reach the backward pass only through the log-sum-exp, which the reference does not read.
  if (attributes.sinks) return;
  std::vector<TestTensor> gradients = {Output(q.shape), Output(k.shape), Output(v.shape)};
  if (attributes.bias) {
    attributes.dscores = {3};
    gradients.push_back(Output({rows[0], rows[1], rows[2], keys}));
  }
  place(cases.Add(ops::kAttentionBackward(with_masks(6)),
                  {cases.Floats(result), q, k, v, forward.outputs[0], forward.outputs[1]},
                  std::move(gradients)));
}

// Rows of [2, keys] in which each value repeats `run` times. The second row is shifted.
TestTensor Runs(int64_t keys, int64_t run, int64_t distinct, DType dtype) {
  std::vector<double> values(2 * keys);
  for (int64_t i = 0; i < 2 * keys; ++i) values[i] = static_cast<double>(i / run % distinct);
  return Tensor({2, keys}, values, dtype);
}

void AddMaskedAttentions(CaseList& cases, bool causal) {
  const ops::Attention plain = {.causal = causal, .scale = 0.3};
  const TestTensor q = cases.Floats({2, 2, 150, 8});
  const TestTensor padding = Runs(150, 70, 2, kBool);  // Hides whole tiles, the first too.
  const TestTensor holes = cases.Values({2, 150}, kBool);
  AddAttention(cases, q, 1, 150, 5, plain, {padding});
  AddAttention(cases, q, 2, 150, 5, plain, {Runs(150, 150, 2, kBool)});  // Hides a whole sample.
  AddAttention(cases, q, 2, 150, 5, plain, {Runs(150, 41, 9, kI32)});
  AddAttention(cases, q, 1, 150, 5, plain, {holes, cases.Integers({2, 150}, kI64, -1, 2)});
  AddAttention(cases, q, 1, 150, 5,
               {.causal = causal, .scale = 0.3, .dropout = 0.25, .random = InMicroBatches(0)},
               {padding, Runs(150, 41, 9, kI64)});
  // Decoding.
  for (const TestTensor& mask : {padding, holes, Runs(150, 150, 2, kBool)}) {
    AddAttention(cases, cases.Floats({2, 4, 1, 35}), 2, 150, 35, {.scale = 0.3}, {mask});
  }
  AddAttention(cases, cases.Floats({2, 2, 3, 8}), 2, 3, 8, plain, {Runs(3, 2, 9, kI32)});
}

void AddShapedScores(CaseList& cases, bool causal) {
  const ops::Attention plain = {.causal = causal, .scale = 0.3};
  const TestTensor q = cases.Floats({2, 2, 150, 8});
  const TestTensor padding = Runs(150, 70, 2, kBool);
  ops::Attention windowed = plain;
  windowed.window_left = 9;
  if (!causal) windowed.window_right = 70;
  AddAttention(cases, q, 1, 150, 5, windowed);
  AddAttention(cases, cases.Floats({1, 2, 2, 8}).Within({1, 2, 90, 8}, {0, 0, 45, 0}), 2, 90, 4,
               windowed);
  AddAttention(cases, q, 2, 150, 5, plain, {cases.Floats({1, 2, 150, 150})});
  AddAttention(cases, q, 1, 150, 5, plain, {padding, cases.Floats({2})});
  windowed.soft_cap = 1.5;
  windowed.dropout = 0.25;
  for (const ops::Blind blind : {ops::Blind::kFilled, ops::Blind::kAdded}) {
    windowed.blind = blind;
    AddAttention(cases, q, 1, 150, 5, windowed, {padding, cases.Floats({2, 1, 1, 150})});
  }
}

void AddAttentions(CaseList& cases) {
  for (const bool causal : {false, true}) {
    const ops::Attention plain = {.causal = causal, .scale = 0.3};
    AddAttention(cases, cases.Floats({2, 2, 64, 32}), 2, 64, 32, plain);
    AddAttention(cases, cases.Floats({1, 1, 163, 64}), 1, 163, 64, plain);
    AddAttention(cases, cases.Floats({2, 6, 37, 5}), 2, 70, 51, plain);
    AddAttention(cases, cases.Floats({1, 3, 70, 19}), 1, 9, 3, plain);
    AddAttention(cases, cases.Floats({1, 1, 1, 130}), 1, 3, 130, {.scale = 0.05});
    AddAttention(cases, cases.Floats({1, 2, 9, 4}, -10, 10), 2, 150, 4,
                 {.causal = causal, .scale = 1.0});
    const ops::Attention dropping = {
        .causal = causal, .scale = 0.3, .dropout = 0.25, .random = InMicroBatches(0)};
    AddAttention(cases, cases.Floats({2, 2, 75, 8}).Within({5, 6, 75, 8}, {3, 2, 0, 0}), 1, 75, 12,
                 dropping);
    AddMaskedAttentions(cases, causal);
    AddShapedScores(cases, causal);
  }
  const ops::Attention plain = {.causal = true, .scale = 0.3};
  AddAttention(cases, cases.Floats({0, 2, 5, 4}), 2, 5, 4, plain);
  AddAttention(cases, cases.Floats({2, 0, 5, 4}), 0, 5, 4, plain);
  AddAttention(cases, cases.Floats({2, 0, 5, 4}), 1, 5, 4, plain);
  AddAttention(cases, cases.Floats({1, 2, 0, 4}), 2, 5, 4, plain);
  AddAttention(cases, cases.Floats({1, 2, 5, 4}), 2, 0, 4, plain);
  AddAttention(cases, cases.Floats({1, 2, 40, 4}).Within({1, 2, 90, 4}, {0, 0, 45, 0}), 2, 90, 4,
               plain);
}

}  // namespace

void AddReductionCases(CaseList& cases) {
  const std::vector<std::array<Shape, 2>> forms = {
      {{{}, {}}},         {{{5, 37}, {}}},          {{{5, 37}, {1}}},
      {{{70, 133}, {0}}}, {{{3, 5, 19}, {0, 2}}},   {{{3, 4, 5, 6}, {0, 2}}},
      {{{3, 1, 7}, {1}}}, {{{3, 5, 7}, {0, 1, 2}}}, {{{0, 5}, {0}}},
      {{{3, 0}, {1}}},    {{{0, 5}, {1}}},
  };
  for (const auto kind : {ops::kSum, ops::kMax}) {
    for (const DType dtype : {kF32, kI32, kI64}) {
      for (const auto& [shape, axes] : forms) {
        AddReduction(cases, kind, cases.Values(shape, dtype), axes);
      }
    }
    for (const int64_t axis : {0, 1}) {
      AddReduction(cases, kind, cases.Floats({251, 199}, -3, -1), {axis});
      TestTensor special = cases.Floats({40, 40});
      special.values[45] = kNotANumber;
      special.values[199] = kInfinite;
      special.values[400] = -kInfinite;
      AddReduction(cases, kind, special, {axis});
    }
  }
  AddReduction(cases, ops::kSum, Tensor({3}, {0x1p30, 0x1p30, 5}, kI32), {0});
  // Adding these one after another in float is wrong in the fourth digit.
  AddReduction(cases, ops::kSum, Tensor({300'000}, std::vector<double>(300'000, 0.1)), {0});
  AddReduction(cases, ops::kSum, Tensor({150'000, 2}, std::vector<double>(300'000, 0.1)), {0});

  const TestTensor special = Tensor({4, 2}, {-kInfinite, -kInfinite, -kInfinite, 1,  //
                                             kInfinite, 1, kNotANumber, 1});
  for (const TestTensor& x :
       {special, cases.Floats({3, 0}), cases.Floats({0, 3}), cases.Floats({5, 65}, 95, 105),
        cases.Floats({5, 3}, -205, -195), cases.Floats({3, 20'011}, -9, 9)}) {
    AddReduction(cases, ops::kLogSumExp, x, {1});
  }
}

void AddLayerCases(CaseList& cases) {
  AddMatmuls(cases);
  AddContractions(cases);
  AddRotaries(cases);
  for (const int64_t axis : {0, 1, 2}) {
    AddSoftmax(cases, cases.Floats({3, 37, 5}, 95, 105), axis);
    AddSoftmax(cases, cases.Floats({3, 41, 211}), axis);
    AddSoftmax(cases, cases.Floats({2, 0, 3}), axis);
  }
  AddSoftmax(cases, Tensor({2, 3}, {-kInfinite, 1, 2, -200, -201, -kInfinite}), 1);
  for (const TestTensor& x : {cases.Floats({7}), cases.Floats({2, 3, 37}), cases.Floats({0, 5}),
                              cases.Floats({4, 64}, 9, 11), cases.Floats({191, 261})}) {
    AddNorm(cases, ops::kLayerNorm, x, 2);
    AddNorm(cases, ops::kLayerNorm, x, 1);
    AddNorm(cases, ops::kRmsNorm, x, 1);
  }
  AddEmbeddings(cases);
  AddAttentions(cases);
}

}  // namespace troupe
