// A thread makes one element of a result. In the backward pass it visits the windows that cover its
// pixel, so that overlapping windows add up in a fixed order. cuDNN's pooling is not used: it wants
// y for a gradient, and does not say which of equal largest pixels gets it.

#include <algorithm>
#include <cmath>

#include "job/kinds/images.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/grid.cuh"
#include "runtime/kernels/float_pointer.h"
#include "runtime/kernels/image_geometry.h"

namespace troupe::cuda {
namespace {

struct Interval {
  int64_t begin;
  int64_t end;
};

// The part of x that the window of output `position` covers.
__device__ Interval Covered(const WindowAxis& axis, int64_t position) {
  const int64_t first = axis.InputAt(position, 0);
  return {std::max<int64_t>(first, 0), std::min(first + axis.window, axis.input)};
}

// The outputs whose windows cover `position` of x.
__device__ Interval Covering(const WindowAxis& axis, int64_t position) {
  const int64_t padded = position + axis.padding;
  return {padded < axis.window ? 0 : (padded - axis.window) / axis.stride + 1,
          std::min(padded / axis.stride + 1, axis.output)};
}

// A tensor is [plane, row, column, depth]. The channels count either as planes or as depths.
struct Pixel {
  int64_t plane;
  int64_t row;
  int64_t column;
  int64_t depth;
};

// Calls visit(pixel) for a rectangle in the sample and channel of `like`, row by row.
template <typename Visit>
__device__ __forceinline__ void ForEachPixel(const Pixel& like, Interval rows, Interval columns,
                                             Visit visit) {
#pragma unroll 1
  for (int64_t row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      visit(Pixel{like.plane, row, column, like.depth});
    }
  }
}

// Relates the pixels of x to those of y.
struct Windows : ImageGeometry {
  __device__ int64_t depths() const { return channels_last ? channels : 1; }
  __device__ int64_t IndexIn(int64_t rows, int64_t columns, const Pixel& pixel) const {
    return ((pixel.plane * rows + pixel.row) * columns + pixel.column) * depths() + pixel.depth;
  }
  __device__ Pixel PixelOf(int64_t rows, int64_t columns, int64_t index) const {
    const int64_t place = index / depths();
    return {place / columns / rows, place / columns % rows, place % columns, index % depths()};
  }

  __device__ int64_t IndexInX(const Pixel& pixel) const {
    return IndexIn(height.input, width.input, pixel);
  }
  __device__ int64_t IndexInY(const Pixel& pixel) const {
    return IndexIn(height.output, width.output, pixel);
  }
  __device__ Pixel PixelOfX(int64_t index) const {
    return PixelOf(height.input, width.input, index);
  }
  __device__ Pixel PixelOfY(int64_t index) const {
    return PixelOf(height.output, width.output, index);
  }

  template <typename Visit>
  __device__ __forceinline__ void ForEachInput(const Pixel& output, Visit visit) const {
    ForEachPixel(output, Covered(height, output.row), Covered(width, output.column), visit);
  }
  template <typename Visit>
  __device__ __forceinline__ void ForEachOutput(const Pixel& input, Visit visit) const {
    ForEachPixel(input, Covering(height, input.row), Covering(width, input.column), visit);
  }

  // The index in x of a window's first largest pixel, where NaN wins. -1 if it is all padding.
  __device__ int64_t Winner(FloatPointer x, const Pixel& output) const {
    int64_t winner = -1;
    float largest = 0;
    ForEachInput(output, [&](const Pixel& input) {
      const float value = x[IndexInX(input)];
      if (winner < 0 || value > largest || (value != value && largest == largest)) {
        winner = IndexInX(input);
        largest = value;
      }
    });
    return winner;
  }
};

// These give element `i` of a result from the kernel's inputs.

struct Largest {
  __device__ float operator()(const Windows& windows, int64_t i, FloatPointer x,
                              FloatPointer /*none*/) const {
    const int64_t winner = windows.Winner(x, windows.PixelOfY(i));
    return winner < 0 ? -INFINITY : x[winner];
  }
};

struct LargestGradient {
  __device__ float operator()(const Windows& windows, int64_t i, FloatPointer dy,
                              FloatPointer x) const {
    float sum = 0;
    windows.ForEachOutput(windows.PixelOfX(i), [&](const Pixel& output) {
      if (windows.Winner(x, output) == i) sum += dy[windows.IndexInY(output)];
    });
    return sum;
  }
};

struct Average {
  __device__ float operator()(const Windows& windows, int64_t i, FloatPointer x,
                              FloatPointer /*none*/) const {
    float sum = 0;
    windows.ForEachInput(windows.PixelOfY(i),
                         [&](const Pixel& input) { sum += x[windows.IndexInX(input)]; });
    return sum / static_cast<float>(windows.taps());
  }
};

struct AverageGradient {
  __device__ float operator()(const Windows& windows, int64_t i, FloatPointer dy,
                              FloatPointer /*none*/) const {
    float sum = 0;
    windows.ForEachOutput(windows.PixelOfX(i),
                          [&](const Pixel& output) { sum += dy[windows.IndexInY(output)]; });
    return sum / static_cast<float>(windows.taps());
  }
};

template <typename Element>
__global__ void Pool(Windows windows, int64_t count, FloatPointer first, FloatPointer second,
                     FloatPointer result) {
  ForEachElement(count, [&](int64_t i) { result.Set(i, Element()(windows, i, first, second)); });
}

template <typename Element>
KernelOrError NewPooling(const KernelSpec& spec) {
  const GpuFunction pool(Pool<Element>);
  const Windows windows = {PlanPooling(spec)};
  const int64_t count = ElementCount(spec.outputs[0].shape);
  return KernelFrom([=, float_operands = FloatOperands(spec)](const Launch& launch) {
    const FloatPointer second =
        launch.inputs.size() > 1 ? float_operands.Input(launch, 1) : FloatPointer();
    return pool.Start(*launch.stream, BlocksForElements(count), windows, count,
                      float_operands.Input(launch, 0), second, float_operands.Output(launch, 0));
  });
}

}  // namespace

void AddPoolingKernels(KernelTable& table) {
  const OperandTypes types = {{kF32OrBF16}, {kF32OrBF16}};
  table.Add(ops::kMaxPool2d, types, NewPooling<Largest>);
  table.Add(ops::kMaxPool2dBackward, types, NewPooling<LargestGradient>);
  table.Add(ops::kAvgPool2d, types, NewPooling<Average>);
  table.Add(ops::kAvgPool2dBackward, types, NewPooling<AverageGradient>);
}

}  // namespace troupe::cuda
