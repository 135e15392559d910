// Reductions, and the layers that are built on them.

#include <algorithm>
#include <cmath>
#include <complex>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "job/kinds/indexing.h"
#include "job/kinds/layers.h"
#include "job/kinds/products.h"
#include "job/kinds/reductions.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

std::span<double> Row(TestTensor& tensor, int64_t row) {
  return std::span(tensor.values).subspan(row * tensor.shape.back(), tensor.shape.back());
}

int64_t Rows(const Operand& tensor) {
  return ElementCount(std::span(tensor.shape).first(tensor.shape.size() - 1));
}

double Dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void AddScaled(std::span<const double> term, double factor, std::span<double> total) {
  for (size_t i = 0; i < term.size(); ++i) total[i] += factor * term[i];
}

// The cases keep their values small enough for exp in double precision.
double LogSumExp(std::span<const double> values) {
  double sum = 0;
  for (const double value : values) sum += std::exp(value);
  return std::log(sum);
}

void Sum(KernelCase& test) {
  TestTensor& x = test.inputs[0];
  ForEachPosition(x.shape, [&](const Shape& at) {
    double& sum = At(test.outputs[0], at);
    sum = IsFloat(x.dtype) ? sum + At(x, at) : Wrap(Bits(sum) + Bits(At(x, at)), x.dtype);
  });
}

void Max(KernelCase& test) {
  TestTensor& x = test.inputs[0];
  const double lowest_integer = x.dtype == DType::kI32 ? -0x1p31 : -0x1p63;
  std::ranges::fill(test.outputs[0].values, IsFloat(x.dtype) ? -kInfinity : lowest_integer);
  ForEachPosition(x.shape, [&](const Shape& at) {
    double& largest = At(test.outputs[0], at);
    if (At(x, at) > largest || std::isnan(At(x, at))) largest = At(x, at);
  });
}

void LogSumExpOfRows(KernelCase& test) {
  for (int64_t row = 0; row < Rows(test.inputs[0]); ++row) {
    test.outputs[0].values[row] = LogSumExp(Row(test.inputs[0], row));
  }
}

void Matmul(KernelCase& test) {
  TestTensor& a = test.inputs[0];
  TestTensor& b = test.inputs[1];
  TestTensor& y = test.outputs[0];
  const bool transpose_a = test.op.As<ops::Matmul>().transpose_a;
  const bool transpose_b = test.op.As<ops::Matmul>().transpose_b;
  const int64_t m = y.shape[y.shape.size() - 2];
  const int64_t n = y.shape.back();
  const int64_t depth = a.shape[a.shape.size() - (transpose_a ? 2 : 1)];
  Shape matrices(std::max(a.shape.size(), b.shape.size()), 1);
  for (const Shape& shape : {a.shape, b.shape}) {
    for (size_t back = 3; back <= shape.size(); ++back) {
      const int64_t size = shape[shape.size() - back];
      if (size != 1) matrices[matrices.size() - back] = size;
    }
  }
  ForEachPosition(matrices, [&](const Shape& at) {
    const double* left = a.values.data() + IndexOf(a.shape, at);
    const double* right = b.values.data() + IndexOf(b.shape, at);
    double* result = y.values.data() + IndexOf(y.shape, at);
    for (int64_t i = 0; i < m; ++i) {
      for (int64_t j = 0; j < n; ++j) {
        for (int64_t k = 0; k < depth; ++k) {
          result[i * n + j] += left[transpose_a ? k * m + i : i * depth + k] *
                               right[transpose_b ? j * depth + k : k * n + j];
        }
      }
    }
  });
}

void Contract(KernelCase& test) {
  TestTensor& a = test.inputs[0];
  TestTensor& b = test.inputs[1];
  const auto& [batch, depth, transpose_a, transpose_b, mode] = test.op.As<ops::Contract>();
  const int64_t rows = std::ssize(a.shape) - batch - depth;
  const auto depths = a.shape.begin() + batch + (transpose_a ? 0 : rows);
  ForEachPosition(test.outputs[0].shape, [&](const Shape& at) {
    ForEachPosition(Shape(depths, depths + depth), [&](const Shape& term) {
      Shape in_a(at.begin(), at.begin() + batch + rows);
      Shape in_b = at;
      in_b.erase(in_b.begin() + batch, in_b.begin() + batch + rows);
      in_a.insert(transpose_a ? in_a.begin() + batch : in_a.end(), term.begin(), term.end());
      in_b.insert(transpose_b ? in_b.end() : in_b.begin() + batch, term.begin(), term.end());
      At(test.outputs[0], at) += At(a, in_a) * At(b, in_b);
    });
  });
}

void Rotary(KernelCase& test) {
  TestTensor& x = test.inputs[0];
  const int64_t pairs = x.shape[3] / 2;
  const bool interleaved = test.op.As<ops::Rotary>().interleaved;
  ForEachPosition({x.shape[0], x.shape[1], x.shape[2], pairs}, [&](const Shape& at) {
    Shape first = at;
    Shape second = at;
    first[3] = interleaved ? 2 * at[3] : at[3];
    second[3] = first[3] + (interleaved ? 1 : pairs);
    const double exponent = -static_cast<double>(at[3]) / static_cast<double>(pairs);
    const double angle =
        At(test.inputs[1], {at[0], at[2]}) * std::pow(test.op.As<ops::Rotary>().base, exponent);
    const std::complex<double> turned =
        std::complex(At(x, first), At(x, second)) *
        std::polar(1.0, test.op.As<ops::Rotary>().inverse ? -angle : angle);
    At(test.outputs[0], first) = turned.real();
    At(test.outputs[0], second) = turned.imag();
  });
}

// Sums term(position) along the case's axis.
TestTensor SumAlongAxis(const KernelCase& test, const std::function<double(const Shape&)>& term) {
  Shape shape = test.inputs[0].shape;
  shape[test.op.As<ops::Axis>().axis] = 1;
  TestTensor sums = Tensor(shape, std::vector<double>(ElementCount(shape)));
  ForEachPosition(test.inputs[0].shape, [&](const Shape& at) { At(sums, at) += term(at); });
  return sums;
}

void Softmax(KernelCase& test) {
  const auto weight = [&](const Shape& at) { return std::exp(At(test.inputs[0], at)); };
  TestTensor sums = SumAlongAxis(test, weight);
  ForEachPosition(test.inputs[0].shape,
                  [&](const Shape& at) { At(test.outputs[0], at) = weight(at) / At(sums, at); });
}

void SoftmaxBackward(KernelCase& test) {
  TestTensor& dy = test.inputs[0];
  TestTensor& y = test.inputs[1];
  TestTensor sums = SumAlongAxis(test, [&](const Shape& at) { return At(dy, at) * At(y, at); });
  ForEachPosition(y.shape, [&](const Shape& at) {
    At(test.outputs[0], at) = At(y, at) * (At(dy, at) - At(sums, at));
  });
}

void Normalize(KernelCase& test) {
  const auto& norm = test.op.As<ops::Norm>();
  const bool centred = test.op.Is(ops::kLayerNorm);
  for (int64_t row = 0; row < Rows(test.inputs[0]); ++row) {
    const std::span<double> x = Row(test.inputs[0], row);
    const auto width = static_cast<double>(x.size());
    const double mean = centred ? std::accumulate(x.begin(), x.end(), 0.0) / width : 0;
    double variance = 0;
    for (const double value : x) variance += (value - mean) * (value - mean) / width;
    const double inverse = 1 / std::sqrt(variance + norm.eps);
    for (size_t i = 0; i < x.size(); ++i) {
      const double bias = norm.bias ? test.inputs[norm.bias.index].values[i] : 0;
      Row(test.outputs[0], row)[i] = (x[i] - mean) * inverse * test.inputs[1].values[i] + bias;
    }
    if (centred) test.outputs[1].values[row] = mean;
    test.outputs.back().values[row] = inverse;
  }
}

void NormalizeBackward(KernelCase& test) {
  const ops::OptionalOutput dbias = test.op.As<ops::NormBackward>().dbias;
  const bool centred = test.op.Is(ops::kLayerNormBackward);
  const std::vector<double>& weight = test.inputs[2].values;
  const auto width = static_cast<double>(weight.size());
  for (int64_t row = 0; row < Rows(test.inputs[0]); ++row) {
    const std::span<double> dy = Row(test.inputs[0], row);
    const std::span<double> x = Row(test.inputs[1], row);
    const double mean = centred ? test.inputs[3].values[row] : 0;
    const double inverse = test.inputs.back().values[row];
    double mean_gradient = 0;
    double variance_gradient = 0;
    for (size_t i = 0; i < x.size(); ++i) {
      if (centred) mean_gradient -= dy[i] * weight[i] * inverse;
      variance_gradient -= dy[i] * weight[i] * (x[i] - mean) * inverse * inverse * inverse / 2;
      test.outputs[1].values[i] += dy[i] * (x[i] - mean) * inverse;
      if (dbias) test.outputs[dbias.index].values[i] += dy[i];
    }
    for (size_t i = 0; i < x.size(); ++i) {
      Row(test.outputs[0], row)[i] =
          dy[i] * weight[i] * inverse +
          (mean_gradient + 2 * (x[i] - mean) * variance_gradient) / width;
    }
  }
}

// Calls visit(id's index, table's row) for the ids in the table's shard.
void ForEachLookup(const Operand& table, const TestTensor& ids,
                   const std::function<void(int64_t, int64_t)>& visit) {
  for (int64_t i = 0; i < std::ssize(ids.values); ++i) {
    const int64_t row = static_cast<int64_t>(ids.values[i]) - table.start[0];
    if (row >= 0 && row < table.shape[0]) visit(i, row);
  }
}

void Embedding(KernelCase& test) {
  TestTensor& table = test.inputs[0];
  ForEachLookup(table, test.inputs[1], [&](int64_t i, int64_t row) {
    AddScaled(Row(table, row), 1, Row(test.outputs[0], i));
  });
  for (const double value : test.inputs[1].values) {
    const auto id = static_cast<int64_t>(value);
    if (test.fault.kernel == 0 && (id < 0 || id >= table.logical_shape[0])) {
      test.fault = {KernelCase::kId, id};
    }
  }
}

void EmbeddingBackward(KernelCase& test) {
  ForEachLookup(test.outputs[0], test.inputs[1], [&](int64_t i, int64_t row) {
    if (row + test.outputs[0].start[0] == test.op.As<ops::Embedding>().padding_index) return;
    AddScaled(Row(test.inputs[0], i), 1, Row(test.outputs[0], row));
  });
}

// One query's attention over the keys that it sees.
struct Query {
  int64_t row;
  int64_t first_key_row;
  double log_sum_exp = 0;
  std::vector<double> probabilities;
  std::vector<double> dropout;
  std::vector<double> slopes;  // Of the soft cap.
  bool passes_gradient = true;
};

// Whether a key is hidden from the query at logical position `query`.
bool IsHidden(KernelCase& test, int64_t sample, int64_t query, int64_t key) {
  const auto& attention = test.op.As<ops::Attention>();
  if (attention.causal && key > query) return true;
  if (attention.window_left && key < query - *attention.window_left) return true;
  if (attention.window_right && key > query + *attention.window_right) return true;
  const ops::OptionalInput mask = attention.key_mask;
  const ops::OptionalInput ids = attention.segment_ids;
  if (mask && At(test.inputs[mask.index], {sample, key}) == 0) return true;
  return ids &&
         At(test.inputs[ids.index], {sample, key}) != At(test.inputs[ids.index], {sample, query});
}

void ForEachQuery(KernelCase& test, TestTensor& q, TestTensor& k,
                  const std::function<void(const Query&)>& visit) {
  const int64_t keys = k.shape[2];
  Operand scores = {q.dtype, q.shape, q.start, q.logical_shape};
  scores.logical_shape[3] = keys;
  int64_t row = 0;
  ForEachPosition({q.shape[0], q.shape[1], q.shape[2]}, [&](const Shape& at) {
    const int64_t group = at[1] / (q.shape[1] / k.shape[1]);
    Query query = {row++, (at[0] * k.shape[1] + group) * keys};
    const auto& attention = test.op.As<ops::Attention>();
    for (int64_t key = 0; key < keys; ++key) {
      const Shape cell = {at[0], at[1], at[2], key};
      double score = attention.scale * Dot(Row(q, query.row), Row(k, query.first_key_row + key));
      const double bent = attention.soft_cap ? std::tanh(score / *attention.soft_cap) : 0;
      if (attention.soft_cap) score = *attention.soft_cap * bent;
      if (attention.bias) score += At(test.inputs[attention.bias.index], cell);
      const bool hidden = IsHidden(test, at[0], q.start[2] + at[2], key);
      query.probabilities.push_back(hidden ? -kInfinity : score);
      query.slopes.push_back(1 - bent * bent);
      query.dropout.push_back(
          attention.dropout == 0
              ? 1
              : DropoutFactor(test, {attention.dropout, attention.random}, scores, cell));
    }
    std::vector<double> with_sink = query.probabilities;
    if (attention.sinks) with_sink.push_back(test.inputs[attention.sinks.index].values[at[1]]);
    query.log_sum_exp = LogSumExp(with_sink);
    for (double& score : query.probabilities) {
      score = score == -kInfinity ? 0 : std::exp(score - query.log_sum_exp);
    }
    if (attention.blind && query.log_sum_exp == -kInfinity) {
      std::ranges::fill(query.probabilities, 1 / static_cast<double>(keys));
      std::ranges::fill(query.dropout, 1);
      query.passes_gradient = attention.blind == ops::Blind::kAdded;
    }
    visit(query);
  });
}

void Attention(KernelCase& test) {
  ForEachQuery(test, test.inputs[0], test.inputs[1], [&](const Query& query) {
    for (int64_t key = 0; key < std::ssize(query.dropout); ++key) {
      AddScaled(Row(test.inputs[2], query.first_key_row + key),
                query.probabilities[key] * query.dropout[key], Row(test.outputs[0], query.row));
    }
    test.outputs[1].values[query.row] = query.log_sum_exp;
  });
}

// Works from q, k and v alone, so that it also checks how a kernel uses the saved outputs.
void AttentionBackward(KernelCase& test) {
  TestTensor& q = test.inputs[1];
  TestTensor& k = test.inputs[2];
  const double scale = test.op.As<ops::Attention>().scale;
  const ops::OptionalOutput dscores = test.op.As<ops::Attention>().dscores;
  ForEachQuery(test, q, k, [&](const Query& query) {
    const std::span<double> dy = Row(test.inputs[0], query.row);
    std::vector<double> gradients = query.dropout;
    for (int64_t key = 0; key < std::ssize(gradients); ++key) {
      gradients[key] *= Dot(dy, Row(test.inputs[3], query.first_key_row + key));
    }
    const double mean = Dot(gradients, query.probabilities);
    for (int64_t key = 0; key < std::ssize(gradients); ++key) {
      const int64_t key_row = query.first_key_row + key;
      const double of_score =
          query.passes_gradient ? query.probabilities[key] * (gradients[key] - mean) : 0;
      if (dscores) test.outputs[dscores.index].values[query.row * k.shape[2] + key] = of_score;
      const double score_gradient = scale * query.slopes[key] * of_score;
      AddScaled(Row(k, key_row), score_gradient, Row(test.outputs[0], query.row));
      AddScaled(Row(q, query.row), score_gradient, Row(test.outputs[1], key_row));
      AddScaled(dy, query.probabilities[key] * query.dropout[key], Row(test.outputs[2], key_row));
    }
  });
}

}  // namespace

Table Reductions() {
  return {{ops::kSum, Sum}, {ops::kMax, Max}, {ops::kLogSumExp, LogSumExpOfRows}};
}

Table Layers() {
  return {
      {ops::kMatmul, Matmul},
      {ops::kContract, Contract},
      {ops::kRotary, Rotary},
      {ops::kSoftmax, Softmax},
      {ops::kSoftmaxBackward, SoftmaxBackward},
      {ops::kLayerNorm, Normalize},
      {ops::kLayerNormBackward, NormalizeBackward},
      {ops::kRmsNorm, Normalize},
      {ops::kRmsNormBackward, NormalizeBackward},
      {ops::kEmbedding, Embedding},
      {ops::kEmbeddingBackward, EmbeddingBackward},
      {ops::kAttention, Attention},
      {ops::kAttentionBackward, AttentionBackward},
  };
}

}  // namespace troupe::reference
