// A thread makes one pixel of a result, and with the channels last a packet of its channels. In the
// backward pass it visits the windows that cover its pixel, so that overlapping windows add up in a
// fixed order. cuDNN's pooling is not used: it wants y for a gradient, and does not say which of
// equal largest pixels gets it.

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "job/kinds/images.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/packet.cuh"
#include "runtime/kernels/image_geometry.h"

namespace troupe::cuda {
namespace {

struct Interval {
  int begin;
  int end;
};

// A WindowAxis in 32 bits.
struct Axis {
  int input;
  int output;
  int window;
  int stride;
  int padding;

  explicit Axis(const WindowAxis& axis)
      : input(static_cast<int>(axis.input)),
        output(static_cast<int>(axis.output)),
        window(static_cast<int>(axis.window)),
        stride(static_cast<int>(axis.stride)),
        padding(static_cast<int>(axis.padding)) {}

  // The part of x that the window of output `position` covers.
  __device__ Interval Covered(int position) const {
    const int first = position * stride - padding;
    return {std::max(first, 0), std::min(first + window, input)};
  }
  // The outputs whose windows cover `position` of x.
  __device__ Interval Covering(int position) const {
    const int padded = position + padding;
    return {padded < window ? 0 : (padded - window) / stride + 1,
            std::min(padded / stride + 1, output)};
  }
};

// Calls visit(row, column) for a rectangle, row by row.
template <typename Visit>
__device__ __forceinline__ void ForEachPixel(Interval rows, Interval columns, Visit visit) {
#pragma unroll 1
  for (int row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
    for (int column = columns.begin; column < columns.end; ++column) visit(row, column);
  }
}

// A tensor is [plane, row, column, depth]. The channels count either as planes or as depths.
struct Windows {
  Axis height;
  Axis width;
  int depths;
  int64_t planes;
};

// A thread's pixel of the result, and at most kWidth of its depths.
template <int kWidth>
struct Place : Windows {
  int64_t plane;
  int row;
  int column;
  int depth;

  template <typename Visit>
  static __device__ __forceinline__ void ForEachDepth(Visit visit) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) visit(i);
  }
  __device__ Lanes In(bool x, int at_row, int at_column) const {
    const int columns = x ? width.input : width.output;
    const int size = (x ? height.input : height.output) * columns * depths;
    return {plane * size + ((at_row * columns + at_column) * depths + depth),
            kWidth == 1 ? 1 : std::min(kWidth, depths - depth)};
  }
  __device__ float share() const { return 1 / (static_cast<float>(height.window) * width.window); }

  // The first largest of a window, where NaN wins, and the number of its pixel in the plane.
  __device__ __forceinline__ Packet Largest(FloatPointer x, int at_row, int at_column,
                                            int (&winners)[kWidth]) const {
    const Interval rows = height.Covered(at_row);
    const Interval columns = width.Covered(at_column);
    Packet largest;
    ForEachDepth([&](int i) {
      largest.at[i] = -INFINITY;
      winners[i] = rows.begin * width.input + columns.begin;
    });
    ForEachPixel(rows, columns, [&](int input_row, int input_column) {
      const Packet values = In(true, input_row, input_column).Load(x);
      ForEachDepth([&](int i) {
        if (values.at[i] <= largest.at[i] || largest.at[i] != largest.at[i]) return;
        largest.at[i] = values.at[i];
        winners[i] = input_row * width.input + input_column;
      });
    });
    return largest;
  }
};

// These give a place's part of the result from the kernel's inputs.

struct Largest {
  static constexpr bool kGivesX = false;
  template <int kWidth>
  __device__ Packet operator()(const Place<kWidth>& at, FloatPointer x,
                               FloatPointer /*none*/) const {
    int winners[kWidth];
    return at.Largest(x, at.row, at.column, winners);
  }
};

struct LargestGradient {
  static constexpr bool kGivesX = true;
  template <int kWidth>
  __device__ Packet operator()(const Place<kWidth>& at, FloatPointer dy, FloatPointer x) const {
    Packet sums;
    ForEachPixel(at.height.Covering(at.row), at.width.Covering(at.column),
                 [&](int row, int column) {
                   int winners[kWidth];
                   at.Largest(x, row, column, winners);
                   const Packet terms = at.In(false, row, column).Load(dy);
                   at.ForEachDepth([&](int i) {
                     if (winners[i] == at.row * at.width.input + at.column)
                       sums.at[i] += terms.at[i];
                   });
                 });
    return sums;
  }
};

template <bool kBackward>
struct Average {
  static constexpr bool kGivesX = kBackward;
  template <int kWidth>
  __device__ Packet operator()(const Place<kWidth>& at, FloatPointer from,
                               FloatPointer /*none*/) const {
    Packet sums;
    ForEachPixel(kBackward ? at.height.Covering(at.row) : at.height.Covered(at.row),
                 kBackward ? at.width.Covering(at.column) : at.width.Covered(at.column),
                 [&](int row, int column) {
                   const Packet terms = at.In(!kBackward, row, column).Load(from);
                   at.ForEachDepth([&](int i) { sums.at[i] += terms.at[i]; });
                 });
    at.ForEachDepth([&](int i) { sums.at[i] *= at.share(); });
    return sums;
  }
};

// A plane of the result has `places` places, `across` of them in each pixel.
template <typename Element, int kWidth>
__global__ void Pool(Windows windows, unsigned places, unsigned across, FloatPointer first,
                     FloatPointer second, FloatPointer result) {
  const unsigned columns = Element::kGivesX ? windows.width.input : windows.width.output;
  ForEachElement(windows.planes * places, [&](int64_t index) {
    const int64_t plane = index / places;
    const auto place = static_cast<unsigned>(index - plane * places);
    const unsigned pixel = place / across;
    const Place<kWidth> at = {windows, plane, static_cast<int>(pixel / columns),
                              static_cast<int>(pixel % columns),
                              static_cast<int>(place % across) * kWidth};
    at.In(Element::kGivesX, at.row, at.column).Store(Element()(at, first, second), result);
  });
}

template <typename Element>
KernelOrError NewPooling(const KernelSpec& spec) {
  constexpr int64_t kMostInPlane = 1 << 30;
  const ImageGeometry shape = PlanPooling(spec);
  const int64_t depths = shape.channels_last ? shape.channels : 1;
  if (std::max(shape.input_pixels(), shape.output_pixels()) * depths > kMostInPlane)
    return Refusal("on a GPU an image may have at most ", kMostInPlane, " elements");
  const Windows windows = {Axis(shape.height), Axis(shape.width), static_cast<int>(depths),
                           shape.samples * (shape.channels_last ? 1 : shape.channels)};
  const GpuFunction pool(depths > 1 ? Pool<Element, kPacket> : Pool<Element, 1>);
  const auto across = static_cast<unsigned>(DivideRoundingUp(depths, kPacket));
  const auto places = static_cast<unsigned>(
      (Element::kGivesX ? shape.input_pixels() : shape.output_pixels()) * across);
  return KernelFrom([=, float_operands = FloatOperands(spec)](const Launch& launch) {
    const FloatPointer second =
        launch.inputs.size() > 1 ? float_operands.Input(launch, 1) : FloatPointer();
    return pool.Start(*launch.stream, BlocksForElements(windows.planes * places), windows, places,
                      across, float_operands.Input(launch, 0), second,
                      float_operands.Output(launch, 0));
  });
}

}  // namespace

void AddPoolingKernels(KernelTable& table) {
  const OperandTypes types = {{kF32OrBF16}, {kF32OrBF16}};
  table.Add(ops::kMaxPool2d, types, NewPooling<Largest>);
  table.Add(ops::kMaxPool2dBackward, types, NewPooling<LargestGradient>);
  table.Add(ops::kAvgPool2d, types, NewPooling<Average<false>>);
  table.Add(ops::kAvgPool2dBackward, types, NewPooling<Average<true>>);
}

}  // namespace troupe::cuda
