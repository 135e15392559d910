// Max and average pooling of images whose channels are last. A vector spans neighbouring channels.

#include <algorithm>

#include "job/kinds/images.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/image_geometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/pooling_channels_last.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

// The part of x that one pixel of y covers.
struct Window {
  int64_t first;  // Where its top left pixel's channels start.
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;

  // Calls visit(offset, tap) in row-major order.
  template <typename Visit>
  HWY_INLINE void ForEachTap(Visit visit) const {
    int32_t tap = 0;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column)
        visit(first + row * row_stride + column * column_stride, Splat(tap++));
    }
  }

  // The first largest, and its tap. NaN wins.
  HWY_INLINE Floats Largest(auto lanes, const float* x, auto& winners) const {
    Floats largest = lanes.Load(x + first);
    winners = Splat(int32_t{0});
    ForEachTap([&](int64_t offset, auto tap) {
      const Floats values = lanes.Load(x + offset);
      const auto wins = hn::AndNot(hn::Le(values, largest), hn::Eq(largest, largest));
      largest = hn::IfThenElse(wins, values, largest);
      winners = hn::IfThenElse(hn::RebindMask(hn::RebindToSigned<FloatTag>(), wins), tap, winners);
    });
    return largest;
  }
};

// Calls visit(window, offset in y, lanes) for all of y. Windows overlap, so a thread takes whole
// samples of some channels, and first clears those of `dx` unless that is null.
template <typename Visit>
void ForEachWindow(const ImageGeometry& shape, float* dx, Visit visit) {
  constexpr int64_t kChannels = 64;
  const int64_t groups = DivideRoundingUp(shape.channels, kChannels);
  const auto span = [](const WindowAxis& axis, int64_t position) {
    const int64_t first = axis.InputAt(position, 0);
    return std::pair(std::max<int64_t>(first, 0), std::min(first + axis.window, axis.input));
  };
  const auto run = [&](int64_t sample, int64_t begin, int64_t end) {
    const int64_t line = shape.width.input * shape.channels;
    const int64_t start = sample * shape.height.input * line;
    for (int64_t pixel = 0; dx != nullptr && pixel < shape.input_pixels(); ++pixel)
      std::fill_n(dx + start + pixel * shape.channels + begin, end - begin, 0.0F);
    int64_t offset = sample * shape.output_pixels() * shape.channels;
    for (int64_t row = 0; row < shape.height.output; ++row) {
      const auto [top, bottom] = span(shape.height, row);
      for (int64_t column = 0; column < shape.width.output; ++column, offset += shape.channels) {
        const auto [left, right] = span(shape.width, column);
        const Window window = {start + top * line + left * shape.channels, bottom - top,
                               right - left, line, shape.channels};
        ForEachVector(begin, end, [&](auto lanes) { visit(window, offset, lanes); });
      }
    }
  };
  ParallelFor(shape.samples * groups, kChannels * shape.input_pixels(),
              [&](int64_t begin, int64_t end) {
                for (int64_t task = begin; task < end; ++task) {
                  const int64_t first = task % groups * kChannels;
                  run(task / groups, first, std::min(first + kChannels, shape.channels));
                }
              });
}

using Integers = hn::Vec<hn::RebindToSigned<FloatTag>>;

void MaxPool(const ImageGeometry& shape, const Launch& launch) {
  ForEachWindow(shape, nullptr, [&](const Window& window, int64_t offset, auto lanes) {
    Integers winners;
    lanes.Store(window.Largest(lanes, launch.Input<float>(0), winners),
                launch.Output<float>(0) + offset);
  });
}

void MaxPoolBackward(const ImageGeometry& shape, const Launch& launch) {
  auto* dx = launch.Output<float>(0);
  ForEachWindow(shape, dx, [&](const Window& window, int64_t offset, auto lanes) {
    Integers winners;
    window.Largest(lanes, launch.Input<float>(1), winners);
    const Floats dy = lanes.Load(launch.Input<float>(0) + offset);
    window.ForEachTap([&](int64_t at, Integers tap) {
      const Floats term = hn::IfThenElseZero(hn::RebindMask(FloatTag(), hn::Eq(winners, tap)), dy);
      lanes.Store(hn::Add(lanes.Load(dx + at), term), dx + at);
    });
  });
}

void AveragePool(const ImageGeometry& shape, const Launch& launch) {
  const float share = 1 / static_cast<float>(shape.taps());
  ForEachWindow(shape, nullptr, [&](const Window& window, int64_t offset, auto lanes) {
    Floats sum = Splat(0.0F);
    window.ForEachTap(
        [&](int64_t at, Integers) { sum = hn::Add(sum, lanes.Load(launch.Input<float>(0) + at)); });
    lanes.Store(hn::Mul(sum, Splat(share)), launch.Output<float>(0) + offset);
  });
}

void AveragePoolBackward(const ImageGeometry& shape, const Launch& launch) {
  const float share = 1 / static_cast<float>(shape.taps());
  auto* dx = launch.Output<float>(0);
  ForEachWindow(shape, dx, [&](const Window& window, int64_t offset, auto lanes) {
    const Floats term = hn::Mul(lanes.Load(launch.Input<float>(0) + offset), Splat(share));
    window.ForEachTap(
        [&](int64_t at, Integers) { lanes.Store(hn::Add(lanes.Load(dx + at), term), dx + at); });
  });
}

Body Prepare(const KernelSpec& spec) {
  const auto pool = spec.op.Is(ops::kMaxPool2d)           ? MaxPool
                    : spec.op.Is(ops::kMaxPool2dBackward) ? MaxPoolBackward
                    : spec.op.Is(ops::kAvgPool2d)         ? AveragePool
                                                          : AveragePoolBackward;
  return [pool, shape = PlanPooling(spec)](const Launch& launch) { pool(shape, launch); };
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(Prepare);
KernelOrError NewChannelsLastPooling(const KernelSpec& spec) {
  return KernelFromBody(HWY_DYNAMIC_DISPATCH(Prepare)(spec));
}
}  // namespace troupe
#endif
