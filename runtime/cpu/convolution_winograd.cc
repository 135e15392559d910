// A 3 x 3 convolution in 4/9 of the multiplications (Lavin and Gray, "Fast algorithms for
// convolutional neural networks", 2016). A tile of 2 x 2 pixels of y is A'[(G w G') * (B' x B)]A,
// for the 4 x 4 pixels of x that it reads. Each of the 16 terms is summed over channels by one
// product. Larger tiles would save more, but round ten times as badly.

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/cpu/convolution.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/convolution_winograd.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

using enum Convolution::Tensor;

// NOLINTBEGIN(modernize-avoid-c-arrays): they keep vector alignment.
template <int kSize>
struct Line {
  Floats at[kSize];
};
// NOLINTEND(modernize-avoid-c-arrays)

// Each multiplies a line by the matrix of that name.
struct BTransposed {
  HWY_INLINE Line<4> operator()(Floats a, Floats b, Floats c, Floats d) const {
    return {{hn::Sub(a, c), hn::Add(b, c), hn::Sub(c, b), hn::Sub(b, d)}};
  }
};
struct G {
  HWY_INLINE Line<4> operator()(Floats a, Floats b, Floats c) const {
    const Floats ends = hn::Add(a, c);
    return {{a, hn::Mul(hn::Add(ends, b), Splat(0.5F)), hn::Mul(hn::Sub(ends, b), Splat(0.5F)), c}};
  }
};
struct GTransposed {
  HWY_INLINE Line<3> operator()(Floats a, Floats b, Floats c, Floats d) const {
    const Floats middle = hn::Mul(hn::Add(b, c), Splat(0.5F));
    return {{hn::Add(a, middle), hn::Mul(hn::Sub(b, c), Splat(0.5F)), hn::Add(middle, d)}};
  }
};
struct A {
  HWY_INLINE Line<4> operator()(Floats a, Floats b) const {
    return {{a, hn::Add(a, b), hn::Sub(a, b), hn::Neg(b)}};
  }
};
struct ATransposed {
  HWY_INLINE Line<2> operator()(Floats a, Floats b, Floats c, Floats d) const {
    return {{hn::Add(hn::Add(a, b), c), hn::Sub(hn::Sub(b, c), d)}};
  }
};

// Where the channels of a square's cells are, row by row. Null cells are zero, and are not stored.
template <int kSide>
using Square = std::array<float*, kSide * kSide>;

// Multiplies the columns of `from`, and then the rows.
template <typename Matrix, int kFrom, int kTo>
HWY_FLATTEN void Transform(const Square<kFrom>& from, int64_t channels, const Square<kTo>& to) {
  ForEachVector(0, channels, [&](auto lanes) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      const auto load = [&](const float* cell) {
        return cell == nullptr ? Splat(0.0F) : lanes.Load(cell);
      };
      const auto column = [&](size_t j) { return Matrix()(load(from[kIndex * kFrom + j])...); };
      const std::array<Line<kTo>, kFrom> columns = {column(kIndex)...};
#pragma GCC unroll 4
      for (int i = 0; i < kTo; ++i) {
        const Line<kTo> row = Matrix()(columns[kIndex].at[i]...);
#pragma GCC unroll 4
        for (int j = 0; j < kTo; ++j) {
          if (to[i * kTo + j] != nullptr) lanes.Store(row.at[j], to[i * kTo + j]);
        }
      }
    }(std::make_index_sequence<kFrom>());
  });
}

// A matrix for each term.
struct Terms {
  float* data;
  int64_t rows;
  int64_t columns;

  MatrixLayout layout() const { return {columns, 1, rows * columns + kWinogradGap}; }
  float* end() const { return data + kWinogradTerms * layout().batch_stride; }
  Square<4> Row(int64_t row) const {
    Square<4> cells;
    for (int term = 0; term < kWinogradTerms; ++term)
      cells[term] = data + layout().At(term, row, 0);
    return cells;
  }
};

struct Image {
  float* data;
  int64_t height;
  int64_t width;
  int64_t channels;
  // How far above and to the left of a tile its square starts.
  int64_t top = 0;
  int64_t left = 0;
};

// Those that cover an image.
struct Tiles {
  int64_t down;
  int64_t across;

  explicit Tiles(const Image& image)
      : down(DivideRoundingUp(image.height, 2)), across(DivideRoundingUp(image.width, 2)) {}

  template <int kSide>
  Square<kSide> SquareOf(const Image& image, int64_t tile) const {
    const int64_t sample = tile / across / down;
    const int64_t top = tile / across % down * 2 - image.top;
    const int64_t left = tile % across * 2 - image.left;
    Square<kSide> cells = {};
    for (int64_t row = std::max<int64_t>(top, 0); row < std::min(top + kSide, image.height);
         ++row) {
      for (int64_t column = std::max<int64_t>(left, 0);
           column < std::min(left + kSide, image.width); ++column) {
        cells[(row - top) * kSide + column - left] =
            image.data + ((sample * image.height + row) * image.width + column) * image.channels;
      }
    }
    return cells;
  }
};

// Calls visit(row) for each of so many rows of some terms, on the whole team.
template <typename Visit>
void ForEachRow(int64_t rows, const Terms& terms, Visit visit) {
  ParallelFor(rows, kWinogradTerms * terms.columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) visit(row);
  });
}

Square<3> TapsOf(float* weight, int64_t output, int64_t channels, bool flipped) {
  Square<3> cells;
  for (int tap = 0; tap < 9; ++tap) cells[tap] = weight + (output * 9 + tap) * channels;
  if (flipped) std::ranges::reverse(cells);
  return cells;
}

// dx is the convolution of dy with the flipped weight. The weight's gradient takes the steps of the
// forward pass backwards from dy.
void Run(const Convolution& shape, const WinogradWorkspace& sizes, const Launch& launch) {
  const auto [x_data, weight, y_data] = shape.Operands(launch);
  const bool to_x = shape.result == kX;
  const Image x = {x_data, shape.height.input, shape.width.input, shape.channels};
  const Image y = {y_data, shape.height.output, shape.width.output, shape.outputs};
  Image from = to_x ? y : x;
  from.top = to_x ? 2 - shape.height.padding : shape.height.padding;
  from.left = to_x ? 2 - shape.width.padding : shape.width.padding;
  const Image& to = to_x ? x : y;
  const Tiles tiles(to);
  const int64_t count = shape.samples * tiles.down * tiles.across;
  const int64_t block = EvenPiece(count, sizes.tiles);

  const Terms weights = {reinterpret_cast<float*>(launch.workspace.data()), shape.outputs,
                         shape.channels};
  const Terms sources = {weights.end(), block, from.channels};
  const Terms results = {sources.end(), block, to.channels};
  const std::span<std::byte> workspace = launch.workspace.subspan(sizes.bytes());
  if (shape.result != kWeight) {
    ForEachRow(weights.rows, weights, [&](int64_t row) {
      Transform<G, 3, 4>(TapsOf(weight, row, weights.columns, to_x), weights.columns,
                         weights.Row(row));
    });
  }
  for (int64_t first = 0; first < count; first += block) {
    const int64_t rows = std::min(block, count - first);
    ForEachRow(rows, sources, [&](int64_t row) {
      Transform<BTransposed, 4, 4>(tiles.SquareOf<4>(from, first + row), from.channels,
                                   sources.Row(row));
    });
    if (shape.result == kWeight) {
      ForEachRow(rows, results, [&](int64_t row) {
        Transform<A, 2, 4>(tiles.SquareOf<2>(to, first + row), to.channels, results.Row(row));
      });
      MultiplyInBlocks(
          {to.channels, from.channels, rows, results.layout().Transposed(), sources.layout(),
           weights.layout(), first > 0, kWinogradTerms, shape.rounds},
          results.data, sources.data, weights.data, workspace);
      continue;
    }
    MultiplyInBlocks({rows, to.channels, from.channels, sources.layout(),
                      to_x ? weights.layout() : weights.layout().Transposed(), results.layout(),
                      false, kWinogradTerms, shape.rounds},
                     sources.data, weights.data, results.data, workspace);
    ForEachRow(rows, results, [&](int64_t row) {
      Transform<ATransposed, 4, 2>(results.Row(row), to.channels,
                                   tiles.SquareOf<2>(to, first + row));
    });
  }
  if (shape.result != kWeight) return;
  ForEachRow(weights.rows, weights, [&](int64_t row) {
    Transform<GTransposed, 4, 3>(weights.Row(row), weights.columns,
                                 TapsOf(weight, row, weights.columns, false));
  });
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(Run);
Body WinogradConvolution(const Convolution& convolution, const WinogradWorkspace& workspace) {
  return [=](const Launch& launch) { HWY_DYNAMIC_DISPATCH(Run)(convolution, workspace, launch); };
}
}  // namespace troupe
#endif
