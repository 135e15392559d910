// A convolution as matrix products (Chellapilla et al., "High performance convolutional neural
// networks for document processing", 2006). A group of x's channels unfolds into a matrix with a
// row for each pixel of y, and a column for each element of the weight's row. The workspace holds
// one block of that matrix at a time.

#include <algorithm>

#include "runtime/cpu/convolution.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/convolution_unfolded.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

using enum Convolution::Tensor;

struct Block {
  int64_t first_pixel;
  int64_t pixels;
  int64_t first_column;
  int64_t columns;
  float* values;

  int64_t end_pixel() const { return first_pixel + pixels; }
  int64_t end_column() const { return first_column + columns; }
};

// A first layer's runs are shorter than a vector, and a masked store costs more than they do.
HWY_INLINE void Copy(const float* from, int64_t stride, int64_t count, float* to) {
  constexpr int64_t kShort = 4;
  if (count < kShort) {
    for (int64_t i = 0; i < kShort - 1; ++i) {
      if (i < count) to[i] = from[i * stride];
    }
  } else if (stride == 1) {
    ForEachVector(0, count, [=](auto lanes) { lanes.Store(lanes.Load(from), to); });
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i * stride];
  }
}

void Add(const float* from, int64_t count, float* to, int64_t stride) {
  if (stride == 1) {
    ForEachVector(0, count,
                  [=](auto lanes) { lanes.Store(hn::Add(lanes.Load(to), lanes.Load(from)), to); });
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * stride] += from[i];
  }
}

// With the channels first, each sample has a matrix, and a block is stored by columns.
struct ChannelsFirst : Convolution {
  int64_t matrices() const { return samples; }
  int64_t pixels() const { return output_pixels(); }
  MatrixLayout Layout(int64_t /*width*/, int64_t rows) const { return {1, rows}; }
  // Where a channel starts, in an image of so many channels and pixels.
  int64_t Start(int64_t sample, int64_t channel, int64_t all, int64_t area) const {
    return (sample * all + channel) * area;
  }

  // Calls visit(values, offset, count) for each run of a block's column that is not padding. The
  // run stands for elements of x from `offset`, a stride of the width apart.
  template <typename Visit>
  HWY_INLINE void ForEachRun(const Block& block, int64_t column, Visit visit) const {
    const int64_t plane = column / taps() * input_pixels();
    const int64_t row_tap = column / width.window % height.window;
    const int64_t shift = width.InputAt(0, column % width.window);
    // The columns of y for which this tap lies inside x.
    const int64_t left = DivideRoundingUp(std::max<int64_t>(-shift, 0), width.stride);
    const int64_t right = std::min(
        DivideRoundingUp(std::max<int64_t>(width.input - shift, 0), width.stride), width.output);
    float* values = block.values + (column - block.first_column) * block.pixels;
    for (int64_t line = block.first_pixel / width.output; line * width.output < block.end_pixel();
         ++line) {
      const int64_t start = line * width.output;
      const int64_t first = std::max(left, block.first_pixel - start);
      const int64_t count = std::min(right, block.end_pixel() - start) - first;
      const int64_t input_row = height.InputAt(line, row_tap);
      if (count <= 0 || !height.Inside(input_row)) continue;
      visit(values + (start + first - block.first_pixel),
            plane + input_row * width.input + first * width.stride + shift, count);
    }
  }

  void Unfold(const float* x, const Block& block) const {
    ParallelFor(block.columns, block.pixels, [&](int64_t begin, int64_t end) {
      std::fill(block.values + begin * block.pixels, block.values + end * block.pixels, 0.0F);
      for (int64_t column = begin; column < end; ++column) {
        ForEachRun(block, block.first_column + column,
                   [&](float* values, int64_t offset, int64_t count) {
                     Copy(x + offset, width.stride, count, values);
                   });
      }
    });
  }

  // Adds the block to dx. A channel's taps overlap, so one thread takes them all.
  void Fold(const Block& block, float* dx) const {
    const int64_t first = block.first_column / taps();
    const int64_t count = DivideRoundingUp(block.end_column(), taps()) - first;
    ParallelFor(count, taps() * block.pixels, [&](int64_t begin, int64_t end) {
      for (int64_t column = std::max((first + begin) * taps(), block.first_column);
           column < std::min((first + end) * taps(), block.end_column()); ++column) {
        ForEachRun(block, column, [&](const float* values, int64_t offset, int64_t length) {
          Add(values, length, dx + offset, width.stride);
        });
      }
    });
  }
};

// With the channels last, the pixels of all samples make one matrix, which is stored by rows.
struct ChannelsLast : Convolution {
  int64_t matrices() const { return 1; }
  int64_t pixels() const { return samples * output_pixels(); }
  MatrixLayout Layout(int64_t row_length, int64_t /*rows*/) const { return {row_length, 1}; }
  int64_t Start(int64_t /*sample*/, int64_t channel, int64_t /*all*/, int64_t /*area*/) const {
    return channel;
  }

  // Calls visit(values, line, offset, count) for each run of a block's row that is not padding. The
  // run stands for neighbouring elements of x from `offset`, in that line of all x's samples.
  template <typename Visit>
  HWY_INLINE void ForEachRun(const Block& block, int64_t pixel, Visit visit) const {
    const int64_t in_group = channels / groups;
    const int64_t sample = pixel / output_pixels();
    const int64_t row = pixel % output_pixels() / width.output;
    const int64_t left = width.InputAt(pixel % width.output, 0);
    // The taps of a line of the window are one run, where they lie together in x.
    const bool joined =
        groups == 1 && width.dilation == 1 && left >= 0 && left + width.window <= width.input;
    const int64_t step = joined ? width.window : 1;
    float* values = block.values + (pixel - block.first_pixel) * block.columns;
    for (int64_t i = 0; i < height.window; ++i) {
      if (!height.Inside(height.InputAt(row, i))) continue;
      const int64_t line = sample * height.input + height.InputAt(row, i);
      for (int64_t j = 0; j < width.window; j += step) {
        const int64_t start = (i * width.window + j) * in_group;
        const int64_t first = std::max(start, block.first_column);
        const int64_t count = std::min(start + step * in_group, block.end_column()) - first;
        const int64_t position = left + j * width.dilation;
        if (count <= 0 || !width.Inside(position)) continue;
        visit(values + (first - block.first_column), line,
              (line * width.input + position) * channels + (first - start), count);
      }
    }
  }

  // Unfolds up to `most` pixels of one row of y, for as long as their windows meet no padding, and
  // returns how many. With few channels, finding each pixel's runs costs more than copying them.
  int64_t UnfoldInside(const float* x, int64_t pixel, int64_t most, float* values) const {
    const int64_t row = pixel % output_pixels() / width.output;
    const int64_t column = pixel % width.output;
    const int64_t left = width.InputAt(column, 0);
    if (left < 0 || left + width.window > width.input || !height.Inside(height.InputAt(row, 0)) ||
        !height.Inside(height.InputAt(row, height.window - 1))) {
      return 0;
    }
    const int64_t count = std::min(most, (width.input - width.window - left) / width.stride + 1);
    const int64_t run = width.window * channels;
    const int64_t from_step = width.stride * channels;
    const int64_t to_step = depth();
    for (int64_t i = 0; i < height.window; ++i) {
      const int64_t line = pixel / output_pixels() * height.input + height.InputAt(row, i);
      const float* from = x + (line * width.input + left) * channels;
      for (int64_t next = 0; next < count; ++next)
        Copy(from + next * from_step, 1, run, values + next * to_step + i * run);
    }
    return count;
  }

  void Unfold(const float* x, const Block& block) const {
    const bool has_whole_lines = groups == 1 && width.dilation == 1 && block.columns == depth();
    ParallelFor(block.pixels, block.columns, [&](int64_t begin, int64_t end) {
      for (int64_t pixel = begin; pixel < end; ++pixel) {
        if (has_whole_lines) {
          pixel += UnfoldInside(x, block.first_pixel + pixel, end - pixel,
                                block.values + pixel * block.columns);
          if (pixel == end) break;
        }
        float* written = block.values + pixel * block.columns;
        float* const end_of_row = written + block.columns;
        ForEachRun(block, block.first_pixel + pixel,
                   [&](float* values, int64_t /*line*/, int64_t offset, int64_t count) {
                     if (written != values) std::fill(written, values, 0.0F);
                     Copy(x + offset, 1, count, values);
                     written = values + count;
                   });
        std::fill(written, end_of_row, 0.0F);
      }
    });
  }

  // Adds the block to dx. Windows overlap, so each thread takes some lines of dx.
  void Fold(const Block& block, float* dx) const {
    const int parts = PartsFor(block.pixels, block.columns);
    RunParts(parts, [&](int part) {
      for (int64_t pixel = block.first_pixel; pixel < block.end_pixel(); ++pixel) {
        ForEachRun(block, pixel,
                   [&](const float* values, int64_t line, int64_t offset, int64_t count) {
                     if (line / 2 % parts == part) Add(values, count, dx + offset, 1);
                   });
      }
    });
  }
};

template <typename Image>
class Unfolding {
 public:
  explicit Unfolding(const Image& image)
      : image_(image),
        // Each pixel of y comes from the same pixel of x, which is then its own matrix.
        pointwise_(std::ranges::all_of(std::array{image.height, image.width}, [](auto axis) {
          return axis.window == 1 && axis.stride == 1 && axis.padding == 0;
        })) {}

  void operator()(const Launch& launch) const {
    const auto [x, weight, y] = image_.Operands(launch);
    if (image_.result == kX && !pointwise_) {
      ParallelFor(image_.samples * image_.channels * image_.input_pixels(), 1,
                  [&](int64_t begin, int64_t end) { std::fill(x + begin, x + end, 0.0F); });
    }
    const int64_t channels = image_.channels / image_.groups;
    const int64_t outputs = image_.outputs / image_.groups;
    for (int64_t sample = 0; sample < image_.matrices(); ++sample) {
      for (int64_t group = 0; group < image_.groups; ++group) {
        RunMatrix(
            {x + image_.Start(sample, group * channels, image_.channels, image_.input_pixels()),
             weight + group * outputs * image_.depth(),
             y + image_.Start(sample, group * outputs, image_.outputs, image_.output_pixels())},
            sample == 0, launch.workspace);
      }
    }
  }

 private:
  // `operands` point at one group. A weight's gradient is written at the first matrix.
  void RunMatrix(const std::array<float*, 3>& operands, bool first,
                 std::span<std::byte> workspace) const {
    const int64_t pixels = image_.pixels();
    const int64_t depth = image_.depth();
    if (pointwise_) {
      return Multiply(operands, {0, pixels, 0, depth, operands[kX]},
                      image_.Layout(image_.channels, pixels), first, workspace);
    }
    // A thread's share of a block stays in its second-level cache, unless the weight is large: that
    // is packed again for each block.
    constexpr int64_t kMostColumns = 768;
    constexpr int64_t kCachedFloats = 64 << 10;
    const std::span<std::byte> product = workspace.first(TeamSize() * kProductThreadBytes);
    const int64_t room = std::ssize(workspace.subspan(product.size())) / int64_t{sizeof(float)};
    const int64_t columns = EvenPiece(depth, kMostColumns);
    const int64_t wanted = TeamSize() * std::max(kCachedFloats, 2 * columns * image_.outputs);
    const int64_t rows = EvenPiece(pixels, std::min(room, wanted) / columns);
    for (int64_t pixel = 0; pixel < pixels; pixel += rows) {
      for (int64_t column = 0; column < depth; column += columns) {
        const Block block = {pixel, std::min(rows, pixels - pixel), column,
                             std::min(columns, depth - column),
                             reinterpret_cast<float*>(&workspace[product.size()])};
        if (image_.result != kX) image_.Unfold(operands[kX], block);
        Multiply(operands, block, image_.Layout(block.columns, block.pixels), first, product);
        if (image_.result == kX) image_.Fold(block, operands[kX]);
      }
    }
  }

  void Multiply(const std::array<float*, 3>& operands, const Block& block,
                const MatrixLayout& of_block, bool first, std::span<std::byte> workspace) const {
    const int64_t outputs = image_.outputs / image_.groups;
    const MatrixLayout of_weight = {image_.depth()};
    const MatrixLayout of_y = image_.Layout(image_.outputs, image_.pixels());
    float* weight = operands[kWeight] + block.first_column;
    float* y = operands[kY] + of_y.At(0, block.first_pixel, 0);
    const auto multiply = [&](ProductShape shape, const float* a, const float* b, float* result) {
      shape.rounds = image_.rounds;
      MultiplyInBlocks(shape, a, b, result, workspace);
    };
    if (image_.result == kY) {
      multiply({block.pixels, outputs, block.columns, of_block, of_weight.Transposed(), of_y,
                block.first_column > 0},
               block.values, weight, y);
    } else if (image_.result == kX) {
      multiply({block.pixels, block.columns, outputs, of_y, of_weight, of_block}, y, weight,
               block.values);
    } else {
      multiply({outputs, block.columns, block.pixels, of_y.Transposed(), of_block, of_weight,
                !first || block.first_pixel > 0},
               y, block.values, weight);
    }
  }

  Image image_;
  bool pointwise_;
};

Body Prepare(const Convolution& convolution) {
  if (convolution.channels_last) return Unfolding(ChannelsLast{convolution});
  return Unfolding(ChannelsFirst{convolution});
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(Prepare);
Body UnfoldedConvolution(const Convolution& convolution) {
  return HWY_DYNAMIC_DISPATCH(Prepare)(convolution);
}
}  // namespace troupe
#endif
