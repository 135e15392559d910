// For one sample and one group, y is the weight times a matrix of x's windows, which has a row for
// each channel and tap, and a column for each pixel of y.

#include "tests/emulator/convolution.h"

#include <vector>

namespace troupe::emulator {
namespace {

constexpr int64_t kInPadding = -1;

// For each element of a matrix, where it lies in a tensor, from the start of its sample and group.
struct Positions {
  template <typename Position>
  Positions(int64_t rows, int64_t columns, Position position) : rows(rows), columns(columns) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) at.push_back(position(row, column));
    }
  }

  int64_t rows;
  int64_t columns;
  std::vector<int64_t> at;
};

}  // namespace

bool Convolution::IsValid() const {
  const auto& [x, weight, y] = tensors;
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t reach = dilation[axis] * (weight.sizes[axis + 2] - 1) + 1;
    const int64_t room = x.sizes[axis + 2] + 2 * padding[axis] - reach;
    if (room < 0 || y.sizes[axis + 2] != room / stride[axis] + 1) return false;
  }
  return x.sizes[0] == y.sizes[0] && weight.sizes[0] == y.sizes[1] &&
         x.sizes[1] % weight.sizes[1] == 0 && y.sizes[1] % (x.sizes[1] / weight.sizes[1]) == 0;
}

void Convolution::Run() const {
  const Tensor& x = tensors[kX];
  const Tensor& weight = tensors[kWeight];
  const Tensor& y = tensors[kY];
  const int64_t channels = weight.sizes[1];
  const int64_t groups = x.sizes[1] / channels;
  const int64_t outputs = y.sizes[1] / groups;
  const int64_t taps = weight.sizes[2] * weight.sizes[3];
  const int64_t pixels = y.sizes[2] * y.sizes[3];
  const auto in_x = [&](int64_t term, int64_t pixel) {
    const int64_t row =
        pixel / y.sizes[3] * stride[0] + term % taps / weight.sizes[3] * dilation[0] - padding[0];
    const int64_t column =
        pixel % y.sizes[3] * stride[1] + term % weight.sizes[3] * dilation[1] - padding[1];
    const bool inside = row >= 0 && row < x.sizes[2] && column >= 0 && column < x.sizes[3];
    return inside ? x.At(0, term / taps, row, column) : kInPadding;
  };
  const auto in_weight = [&](int64_t output, int64_t term) {
    return weight.At(output, term / taps, term % taps / weight.sizes[3], term % weight.sizes[3]);
  };
  const auto in_y = [&](int64_t output, int64_t pixel) {
    return y.At(0, output, pixel / y.sizes[3], pixel % y.sizes[3]);
  };
  const std::array<Positions, 3> positions = {Positions(channels * taps, pixels, in_x),
                                              Positions(outputs, channels * taps, in_weight),
                                              Positions(outputs, pixels, in_y)};

  std::vector<float> sums(tensors[result].count());
  for (int64_t sample = 0; sample < x.sizes[0]; ++sample) {
    for (int64_t group = 0; group < groups; ++group) {
      const std::array<int64_t, 3> starts = {x.At(sample, group * channels, 0, 0),
                                             weight.At(group * outputs, 0, 0, 0),
                                             y.At(sample, group * outputs, 0, 0)};
      const auto load = [&](Role role) {
        Matrix matrix(positions[role].rows, positions[role].columns);
        for (size_t index = 0; index < matrix.values.size(); ++index) {
          const int64_t at = positions[role].at[index];
          if (at != kInPadding)
            matrix.values[index] = tensors[role].elements.Load(starts[role] + at);
        }
        return matrix;
      };
      const Matrix part = result == kY   ? Product({load(kWeight)}, {load(kX)})
                          : result == kX ? Product({load(kWeight), true}, {load(kY)})
                                         : Product({load(kY)}, {load(kX), true});
      for (size_t index = 0; index < part.values.size(); ++index) {
        const int64_t at = positions[result].at[index];
        if (at != kInPadding) sums[starts[result] + at] += part.values[index];
      }
    }
  }
  const Elements& out = tensors[result].elements;
  for (int64_t index = 0; index < std::ssize(sums); ++index) {
    out.Store(index, sums[index] + (accumulates ? out.Load(index) : 0));
  }
}

}  // namespace troupe::emulator
