// A convolution as matrix products (Chellapilla et al., "High performance convolutional neural
// networks for document processing", 2006). One sample's group of channels unfolds into a matrix
// with a row for each channel and tap, and a column for each pixel of y. The workspace holds one
// block of that matrix at a time.

#include <algorithm>

#include "runtime/cpu/convolution.h"
#include "runtime/cpu/parallel.h"

namespace troupe {
namespace {

using enum Convolution::Tensor;

// A dense block of the unfolded matrix.
struct Block {
  int64_t first_row;
  int64_t rows;
  int64_t first_column;
  int64_t columns;
  float* values;
};

// Calls visit(values, offset, count) for each run of a block's row that is not padding. The run
// stands for elements of x from `offset`, a stride of the width apart.
template <typename Visit>
void ForEachRun(const Convolution& convolution, const Block& block, int64_t row, Visit visit) {
  const WindowAxis& height = convolution.height;
  const WindowAxis& width = convolution.width;
  const int64_t plane = row / convolution.taps() * convolution.input_pixels();
  const int64_t row_tap = row / width.window % height.window;
  const int64_t shift = width.InputAt(0, row % width.window);
  // The columns of y for which this tap lies inside x.
  const int64_t left = DivideRoundingUp(std::max<int64_t>(-shift, 0), width.stride);
  const int64_t right = std::min(
      DivideRoundingUp(std::max<int64_t>(width.input - shift, 0), width.stride), width.output);
  float* values = block.values + (row - block.first_row) * block.columns;
  const int64_t end = block.first_column + block.columns;
  for (int64_t line = block.first_column / width.output; line * width.output < end; ++line) {
    const int64_t start = line * width.output;
    const int64_t first = std::max(left, block.first_column - start);
    const int64_t count = std::min(right, end - start) - first;
    const int64_t input_row = height.InputAt(line, row_tap);
    if (count <= 0 || !height.Inside(input_row)) continue;
    visit(values + (start + first - block.first_column),
          plane + input_row * width.input + first * width.stride + shift, count);
  }
}

void Unfold(const Convolution& convolution, const float* x, const Block& block) {
  const int64_t stride = convolution.width.stride;
  ParallelFor(block.rows, block.columns, [&](int64_t begin, int64_t end) {
    std::fill(block.values + begin * block.columns, block.values + end * block.columns, 0.0F);
    for (int64_t row = block.first_row + begin; row < block.first_row + end; ++row) {
      ForEachRun(convolution, block, row, [=](float* values, int64_t offset, int64_t count) {
        if (stride == 1) {
          std::copy_n(x + offset, count, values);
        } else {
          for (int64_t i = 0; i < count; ++i) values[i] = x[offset + i * stride];
        }
      });
    }
  });
}

// Adds the block to dx. A channel's taps overlap, so one thread takes them all.
void Fold(const Convolution& convolution, const Block& block, float* dx) {
  const int64_t stride = convolution.width.stride;
  const int64_t taps = convolution.taps();
  const int64_t first_channel = block.first_row / taps;
  const int64_t end_row = block.first_row + block.rows;
  const int64_t channels = DivideRoundingUp(end_row, taps) - first_channel;
  ParallelFor(channels, taps * block.columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = std::max((first_channel + begin) * taps, block.first_row);
         row < std::min((first_channel + end) * taps, end_row); ++row) {
      ForEachRun(convolution, block, row, [=](const float* values, int64_t offset, int64_t count) {
        for (int64_t i = 0; i < count; ++i) dx[offset + i * stride] += values[i];
      });
    }
  });
}

// `operands` point at one sample's group. A weight's gradient is written at the first sample.
absl::Status RunBlock(const Convolution& convolution, const std::array<float*, 3>& operands,
                      const Block& block, bool first_sample) {
  const int64_t outputs = convolution.outputs / convolution.groups;
  const int64_t depth = convolution.depth();
  const int64_t pixels = convolution.output_pixels();
  float* weight = operands[kWeight] + block.first_row;
  float* y = operands[kY] + block.first_column;
  if (convolution.result == kX) {
    TROUPE_RETURN_IF_ERROR(
        onednn::Check(dnnl_sgemm('T', 'N', block.rows, block.columns, outputs, 1, weight, depth, y,
                                 pixels, 0, block.values, block.columns)));
    Fold(convolution, block, operands[kX]);
    return absl::OkStatus();
  }
  Unfold(convolution, operands[kX], block);
  if (convolution.result == kY) {
    const float kept = block.first_row == 0 ? 0 : 1;
    return onednn::Check(dnnl_sgemm('N', 'N', outputs, block.columns, block.rows, 1, weight, depth,
                                    block.values, block.columns, kept, y, pixels));
  }
  const float kept = first_sample && block.first_column == 0 ? 0 : 1;
  return onednn::Check(dnnl_sgemm('N', 'T', outputs, block.rows, block.columns, 1, y, pixels,
                                  block.values, block.columns, kept, weight, depth));
}

// The length of equal pieces, none longer than `limit`, that cover `size`.
int64_t EvenPiece(int64_t size, int64_t limit) {
  return DivideRoundingUp(size, DivideRoundingUp(size, limit));
}

absl::Status Run(const Convolution& convolution, const Launch& launch) {
  // A block takes a quarter of the workspace, which leaves room in the cache for the product.
  constexpr int64_t kMaxRows = 512;
  const auto room = static_cast<int64_t>(launch.workspace.size() / sizeof(float) / 4);
  const int64_t depth = convolution.depth();
  const int64_t pixels = convolution.output_pixels();
  const int64_t rows = EvenPiece(depth, kMaxRows);
  const int64_t columns = EvenPiece(pixels, room / rows);

  const int64_t groups = convolution.groups;
  const int64_t x_count = convolution.channels / groups * convolution.input_pixels();
  const int64_t outputs = convolution.outputs / groups;
  const auto [x, weight, y] = convolution.Operands(launch);
  for (int64_t group = 0; group < convolution.samples * groups; ++group) {
    const std::array operands = {x + group * x_count, weight + group % groups * outputs * depth,
                                 y + group * outputs * pixels};
    if (convolution.result == kX) std::fill_n(operands[kX], x_count, 0.0F);
    for (int64_t column = 0; column < pixels; column += columns) {
      for (int64_t row = 0; row < depth; row += rows) {
        const Block block = {row, std::min(rows, depth - row), column,
                             std::min(columns, pixels - column),
                             reinterpret_cast<float*>(launch.workspace.data())};
        TROUPE_RETURN_IF_ERROR(RunBlock(convolution, operands, block, group < groups));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::unique_ptr<Kernel> NewUnfoldedConvolution(const Convolution& convolution) {
  return KernelFrom([convolution](const Launch& launch) { return Run(convolution, launch); });
}

}  // namespace troupe
