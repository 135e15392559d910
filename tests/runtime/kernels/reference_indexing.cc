// The kinds that index, choose or scan.

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "job/kinds/elementwise.h"
#include "job/kinds/indexing.h"
#include "job/kinds/products.h"
#include "job/kinds/reductions.h"
#include "job/kinds/sources.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe::reference {
namespace {

// Clamps an index to [0, highest], and records the first that was not there.
int64_t Checked(KernelCase& test, double value, int64_t highest) {
  const auto index = static_cast<int64_t>(value);
  if (test.fault.kernel == 0 && (index < 0 || index > highest)) {
    test.fault = {KernelCase::kId, index};
  }
  return std::clamp<int64_t>(index, 0, highest);
}

using PairVisitor = std::function<void(double& in_part, double& in_whole)>;

void ForEachInWindow(KernelCase& test, TestTensor& part, TestTensor& whole,
                     const PairVisitor& visit) {
  const int64_t axis = AxisOf(test.op);
  const int64_t start =
      Checked(test, test.inputs.back().values[0], whole.shape[axis] - part.shape[axis]);
  ForEachPosition(part.shape, [&](const Shape& at) {
    Shape moved = at;
    moved[axis] += start;
    visit(At(part, at), At(whole, moved));
  });
}

void DynamicSlice(KernelCase& test) {
  ForEachInWindow(test, test.outputs[0], test.inputs[0], [](double& y, double x) { y = x; });
}

void DynamicUpdate(KernelCase& test) {
  test.outputs[0].values = test.inputs[0].values;
  ForEachInWindow(test, test.inputs[1], test.outputs[0], [](double part, double& y) { y = part; });
}

void ForEachGathered(KernelCase& test, TestTensor& part, TestTensor& whole,
                     const PairVisitor& visit) {
  ForEachPosition(part.shape, [&](const Shape& at) {
    Shape source = at;
    source[AxisOf(test.op)] =
        Checked(test, At(test.inputs[1], at), whole.shape[AxisOf(test.op)] - 1);
    visit(At(part, at), At(whole, source));
  });
}

void Gather(KernelCase& test) {
  ForEachGathered(test, test.outputs[0], test.inputs[0], [](double& y, double x) { y = x; });
}

void GatherBackward(KernelCase& test) {
  ForEachGathered(test, test.inputs[0], test.outputs[0], [](double dy, double& dx) { dx += dy; });
}

void Scatter(KernelCase& test) {
  ForEachGathered(test, test.inputs[0], test.outputs[0], [](double x, double& y) { y = x; });
}

void Arange(KernelCase& test) {
  TestTensor& y = test.outputs[0];
  for (int64_t i = 0; i < y.shape[0]; ++i) {
    y.values[i] = test.op.As<ops::Arange>().start +
                  test.op.As<ops::Arange>().step * static_cast<double>(y.start[0] + i);
  }
}

// The elements of x along `axis`, through `position`.
std::vector<double> Line(TestTensor& x, Shape position, int64_t axis) {
  std::vector<double> line;
  for (position[axis] = 0; position[axis] < x.shape[axis]; ++position[axis]) {
    line.push_back(At(x, position));
  }
  return line;
}

double FirstLargest(const std::vector<double>& values) {
  auto found = std::ranges::find_if(values, [](double value) { return std::isnan(value); });
  if (found == values.end()) found = std::ranges::max_element(values);
  return static_cast<double>(found - values.begin());
}

void Argmax(KernelCase& test) {
  ForEachPosition(test.outputs[0].shape, [&](const Shape& at) {
    At(test.outputs[0], at) = FirstLargest(Line(test.inputs[0], at, AxisOf(test.op)));
  });
}

void CumulativeSum(KernelCase& test) {
  TestTensor& y = test.outputs[0];
  const int64_t axis = AxisOf(test.op);
  const bool reverse = test.op.As<ops::Cumsum>().reverse;
  Shape lines = y.shape;
  lines[axis] = 1;
  ForEachPosition(lines, [&](Shape at) {
    double sum = 0;
    for (int64_t i = 0; i < y.shape[axis]; ++i) {
      at[axis] = reverse ? y.shape[axis] - 1 - i : i;
      sum += At(test.inputs[0], at);
      At(y, at) = IsFloat(y.dtype) ? sum : Wrap(Bits(sum), y.dtype);
    }
  });
}

void Sample(KernelCase& test) {
  TestTensor& logits = test.inputs[0];
  const int64_t classes = logits.shape.back();
  const int64_t top_k = test.op.As<ops::Sample>().top_k;
  ForEachPosition(test.outputs[0].shape, [&](Shape at) {
    std::vector<double> scores = Line(logits, at, std::ssize(at) - 1);
    std::vector<double> sorted = scores;
    std::ranges::sort(sorted, std::greater());
    const double least = sorted[(top_k == 0 ? classes : std::min(top_k, classes)) - 1];
    for (at.back() = 0; at.back() < classes; ++at.back()) {
      const double uniform =
          ((RandomWord(test, test.op.As<ops::Sample>().random, logits, at) >> 9U) + 0.5) * 0x1p-23;
      double& score = scores[at.back()];
      score = score < least
                  ? -std::numeric_limits<double>::infinity()
                  : score / test.op.As<ops::Sample>().temperature - std::log(-std::log(uniform));
    }
    At(test.outputs[0], at) = FirstLargest(scores);
  });
}

void Argsort(KernelCase& test) {
  TestTensor& y = test.outputs[0];
  const int64_t axis = std::ssize(y.shape) - 1;
  const auto key = [](double value) {
    return std::pair(std::isnan(value), std::isnan(value) ? 0 : value);
  };
  Shape lines = y.shape;
  lines[axis] = 1;
  ForEachPosition(lines, [&](Shape at) {
    const std::vector<double> line = Line(test.inputs[0], at, axis);
    std::vector<size_t> order(line.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](size_t i, size_t j) {
      return test.op.As<ops::Argsort>().descending ? key(line[j]) < key(line[i])
                                                   : key(line[i]) < key(line[j]);
    });
    for (; at[axis] < y.shape[axis]; ++at[axis]) At(y, at) = static_cast<double>(order[at[axis]]);
  });
}

void FloorDivide(KernelCase& test) {
  TestTensor& y = test.outputs[0];
  for (size_t i = 0; i < y.values.size(); ++i) {
    const double divisor = test.inputs[1].values[i];
    if (divisor == 0 && test.fault.kernel == 0) test.fault = {KernelCase::kId, 0};
    if (divisor != 0)
      y.values[i] = Wrap(Bits(std::floor(test.inputs[0].values[i] / divisor)), y.dtype);
  }
}

// The cases are all I32.
void Literal(KernelCase& test) {
  for (size_t i = 0; i < test.outputs[0].values.size(); ++i) {
    const auto word = static_cast<uint64_t>(test.op.As<ops::Literal>().words[i / 2]);
    test.outputs[0].values[i] = Wrap(word >> (i % 2 * 32), DType::kI32);
  }
}

void Uniform(KernelCase& test) {
  TestTensor& y = test.outputs[0];
  ForEachPosition(y.shape, [&](const Shape& at) {
    At(y, at) = (RandomWord(test, test.op.As<ops::Uniform>().random, y, at) >> 8U) * 0x1p-24;
  });
}

// Calls visit(element of the first input, element of `wide`, element of the row's matrix).
void ForEachRouted(KernelCase& test, TestTensor& wide, TestTensor& weights,
                   const std::function<void(double, double&, double&)>& visit) {
  const int64_t depth = test.inputs[0].shape.back();
  const int64_t columns = wide.shape.back();
  const bool transposed = test.op.As<ops::RoutedMatmul>().transpose_b;
  for (int64_t row = 0; row < std::ssize(test.inputs[2].values); ++row) {
    const int64_t expert = static_cast<int64_t>(test.inputs[2].values[row]) - weights.start[0];
    if (expert < 0 || expert >= weights.shape[0]) continue;
    for (int64_t cell = 0; cell < depth * columns; ++cell) {
      const int64_t k = transposed ? cell % depth : cell / columns;
      const int64_t column = transposed ? cell / depth : cell % columns;
      visit(test.inputs[0].values[row * depth + k], wide.values[row * columns + column],
            weights.values[expert * depth * columns + cell]);
    }
  }
}

void RoutedMatmul(KernelCase& test) {
  for (const double id : test.inputs[2].values)
    Checked(test, id, test.op.As<ops::RoutedMatmul>().experts - 1);
  ForEachRouted(test, test.outputs[0], test.inputs[1],
                [](double x, double& y, double weight) { y += x * weight; });
}

void RoutedMatmulBackwardWeight(KernelCase& test) {
  ForEachRouted(test, test.inputs[1], test.outputs[0],
                [](double a, double b, double& gradient) { gradient += a * b; });
}

}  // namespace

Table Indexing() {
  return {
      {ops::kDynamicSlice, DynamicSlice},
      {ops::kDynamicUpdate, DynamicUpdate},
      {ops::kGather, Gather},
      {ops::kGatherBackward, GatherBackward},
      {ops::kArange, Arange},
      {ops::kArgmax, Argmax},
      {ops::kCumsum, CumulativeSum},
      {ops::kSample, Sample},
      {ops::kScatter, Scatter},
      {ops::kArgsort, Argsort},
      {ops::kFloorDivide, FloorDivide},
      {ops::kLiteral, Literal},
      {ops::kUniform, Uniform},
      {ops::kRoutedMatmul, RoutedMatmul},
      {ops::kRoutedMatmulBackwardWeight, RoutedMatmulBackwardWeight},
  };
}

}  // namespace troupe::reference
