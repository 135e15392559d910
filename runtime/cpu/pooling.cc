// Max and average pooling, with the channels first. A vector spans neighbouring windows of one row
// of y.

#include <algorithm>
#include <array>

#include "job/kinds/images.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/image_geometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/pooling.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

using IntegerTag = hn::RebindToSigned<FloatTag>;
using Integers = hn::Vec<IntegerTag>;

// Reads every `stride`th element from x[first]. Lanes outside x's `size` elements are zero.
HWY_INLINE Floats LoadStrided(const float* x, int64_t size, int64_t first, int64_t stride) {
  if (stride <= 2 && first >= 0 && first + stride * kLanes<float> <= size) {
    const Floats low = hn::LoadU(FloatTag(), x + first);
    if (stride == 1) return low;
    return hn::ConcatEven(FloatTag(), hn::LoadU(FloatTag(), x + first + kLanes<float>), low);
  }
  std::array<float, kLanes<float>> values;
  for (float& value : values) {
    value = first >= 0 && first < size ? x[first] : 0;
    first += stride;
  }
  return hn::LoadU(FloatTag(), values.data());
}

// A vector of windows, from `column` in `row` of one plane of y.
struct Windows {
  const ImageGeometry& geometry;
  int64_t plane;
  int64_t row;
  int64_t column;

  // Calls visit(values, inside, pixels) for the windows' elements in row-major order. `inside`
  // marks the lanes that are not padding, and `pixels` gives their positions in the plane.
  template <typename Visit>
  HWY_INLINE void ForEachTap(const float* x, Visit visit) const {
    const WindowAxis& width = geometry.width;
    const int64_t size = geometry.samples * geometry.channels * geometry.input_pixels();
    const auto splat = [](int64_t value) { return Splat(static_cast<int32_t>(value)); };
    const Integers steps = hn::Mul(hn::Iota(IntegerTag(), 0), splat(width.stride));
    for (int64_t i = 0; i < geometry.height.window; ++i) {
      const int64_t input_row = geometry.height.InputAt(row, i);
      if (!geometry.height.Inside(input_row)) continue;
      const int64_t row_start = input_row * width.input;
      for (int64_t j = 0; j < width.window; ++j) {
        const int64_t first = width.InputAt(column, j);
        const Integers columns = hn::Add(steps, splat(first));
        const auto inside = hn::And(hn::Ge(columns, splat(0)), hn::Lt(columns, splat(width.input)));
        visit(
            LoadStrided(x, size, plane * geometry.input_pixels() + row_start + first, width.stride),
            hn::RebindMask(FloatTag(), inside), hn::Add(columns, splat(row_start)));
      }
    }
  }

  // The first largest of each window, and its pixel, or -1 if the window is all padding. NaN wins.
  HWY_INLINE Floats Largest(const float* x, Integers& winners) const {
    Floats largest = Splat(-kInfinity);
    winners = Splat(int32_t{-1});
    ForEachTap(x, [&](Floats values, auto inside, Integers pixels) {
      const auto first = hn::RebindMask(FloatTag(), hn::IsNegative(winners));
      const auto larger = hn::AndNot(hn::Le(values, largest), hn::Eq(largest, largest));
      const auto wins = hn::And(inside, hn::Or(first, larger));
      largest = hn::IfThenElse(wins, values, largest);
      winners = hn::IfThenElse(hn::RebindMask(IntegerTag(), wins), pixels, winners);
    });
    return largest;
  }
};

// Calls visit(windows, lanes) for the whole of a plane of y. The lanes index all of y.
template <typename Visit>
HWY_INLINE void ForEachWindows(const ImageGeometry& geometry, int64_t plane, Visit visit) {
  const int64_t columns = geometry.width.output;
  for (int64_t row = 0; row < geometry.height.output; ++row) {
    const int64_t first = plane * geometry.output_pixels() + row * columns;
    ForEachVector(first, first + columns, [&](auto lanes) {
      visit(Windows{geometry, plane, row, lanes.first - first}, lanes);
    });
  }
}

void MaxPool(const ImageGeometry& geometry, const Launch& launch, int64_t plane) {
  ForEachWindows(geometry, plane, [&](const Windows& windows, auto lanes) {
    Integers winners;
    lanes.Store(windows.Largest(launch.Input<float>(0), winners), launch.Output<float>(0));
  });
}

float* ClearedPlane(const ImageGeometry& geometry, const Launch& launch, int64_t plane) {
  float* dx = launch.Output<float>(0) + plane * geometry.input_pixels();
  std::fill_n(dx, geometry.input_pixels(), 0.0F);
  return dx;
}

void MaxPoolBackward(const ImageGeometry& geometry, const Launch& launch, int64_t plane) {
  const auto* dy = launch.Input<float>(0);
  float* dx = ClearedPlane(geometry, launch, plane);
  ForEachWindows(geometry, plane, [&](const Windows& windows, auto lanes) {
    Integers winners;
    windows.Largest(launch.Input<float>(1), winners);
    std::array<int32_t, kLanes<float>> pixels;
    hn::StoreU(winners, IntegerTag(), pixels.data());
    for (int64_t i = 0; i < lanes.count; ++i) {
      if (pixels[i] >= 0) dx[pixels[i]] += dy[lanes.first + i];
    }
  });
}

void AveragePool(const ImageGeometry& geometry, const Launch& launch, int64_t plane) {
  const Floats share = Splat(1 / static_cast<float>(geometry.taps()));
  ForEachWindows(geometry, plane, [&](const Windows& windows, auto lanes) {
    Floats sum = Splat(0.0F);
    windows.ForEachTap(launch.Input<float>(0), [&](Floats values, auto inside, Integers) {
      sum = hn::Add(sum, hn::IfThenElseZero(inside, values));
    });
    lanes.Store(hn::Mul(sum, share), launch.Output<float>(0));
  });
}

void AveragePoolBackward(const ImageGeometry& geometry, const Launch& launch, int64_t plane) {
  const WindowAxis height = geometry.height;
  const WindowAxis width = geometry.width;
  const float share = 1 / static_cast<float>(geometry.taps());
  const float* dy = launch.Input<float>(0) + plane * geometry.output_pixels();
  float* dx = ClearedPlane(geometry, launch, plane);
  for (int64_t row = 0; row < height.output; ++row, dy += width.output) {
    for (int64_t i = 0; i < height.window; ++i) {
      if (!height.Inside(height.InputAt(row, i))) continue;
      float* sums = dx + height.InputAt(row, i) * width.input;
      for (int64_t column = 0; column < width.output; ++column) {
        const int64_t first = width.InputAt(column, 0);
        const int64_t end = std::min(first + width.window, width.input);
        const float term = share * dy[column];
        for (int64_t j = std::max<int64_t>(first, 0); j < end; ++j) sums[j] += term;
      }
    }
  }
}

template <void (*kPool)(const ImageGeometry&, const Launch&, int64_t plane)>
KernelOrError NewPooling(const KernelSpec& spec) {
  constexpr int64_t kMaxPixels = 1 << 30;  // Positions in a plane are 32-bit lanes.
  const ImageGeometry geometry = PlanPooling(spec);
  if (geometry.input_pixels() > kMaxPixels) {
    return Refusal("on a CPU an image may have at most ", kMaxPixels, " pixels");
  }
  if (geometry.channels_last) return NewChannelsLastPooling(spec);
  return KernelFromBody([geometry](const Launch& launch) {
    ParallelFor(geometry.samples * geometry.channels, geometry.output_pixels() * geometry.taps(),
                [&](int64_t begin, int64_t end) {
                  for (int64_t plane = begin; plane < end; ++plane) kPool(geometry, launch, plane);
                });
  });
}

void AddKernels(KernelTable& table) {
  table.Add(ops::kMaxPool2d, NewPooling<MaxPool>);
  table.Add(ops::kMaxPool2dBackward, NewPooling<MaxPoolBackward>);
  table.Add(ops::kAvgPool2d, NewPooling<AveragePool>);
  table.Add(ops::kAvgPool2dBackward, NewPooling<AveragePoolBackward>);
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddPoolingKernels(KernelTable& table) { HWY_DYNAMIC_DISPATCH(AddKernels)(table); }
}  // namespace troupe
#endif
