// A depthwise convolution has too little arithmetic for a matrix product. A vector spans
// neighbouring channels, and the workspace holds the weight as [taps, channels].

#include <algorithm>
#include <array>
#include <vector>

#include "job/kinds/device_kind.h"
#include "runtime/cpu/convolution.h"
#include "runtime/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/convolution_depthwise.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

using enum Convolution::Tensor;

// A pixel that goes into a result along one axis, and the tap that multiplies it. Both are offsets
// in elements.
struct Term {
  int64_t source;
  int64_t tap;
};
using Terms = std::vector<Term>;

// For each position of y, or of x.
std::vector<Terms> TermsAlong(const WindowAxis& axis, bool of_x, int64_t source_stride,
                              int64_t tap_stride) {
  std::vector<Terms> terms(of_x ? axis.input : axis.output);
  for (int64_t output = 0; output < axis.output; ++output) {
    for (int64_t tap = 0; tap < axis.window; ++tap) {
      const int64_t input = axis.InputAt(output, tap);
      if (!axis.Inside(input)) continue;
      terms[of_x ? input : output].push_back(
          {(of_x ? output : input) * source_stride, tap * tap_stride});
    }
  }
  return terms;
}

// Calls visit.operator()<count>(lanes) for runs of `count` vectors that cover the channels. Several
// sums at a time hide the latency of an addition.
template <typename Visit>
HWY_INLINE void ForEachVectors(int64_t channels, Visit visit) {
  constexpr int64_t kStep = kLanes<float>;
  int64_t first = 0;
  for (; first + 4 * kStep <= channels; first += 4 * kStep) {
    visit.template operator()<4>(Lanes<float, true>{first, kStep});
  }
  if (first + 2 * kStep <= channels) {
    visit.template operator()<2>(Lanes<float, true>{first, kStep});
    first += 2 * kStep;
  }
  ForEachVector(first, channels, [&](auto lanes) { visit.template operator()<1>(lanes); });
}

// Sums of products, for some neighbouring vectors of channels.
template <int kVectors>
struct Sums {
  Floats at[kVectors];  // NOLINT(modernize-avoid-c-arrays): keeps vector alignment.

  template <typename Visit>
  HWY_INLINE void ForEach(Visit visit) {
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) visit(at[i], i * kLanes<float>);
  }
  HWY_INLINE Sums() {
    ForEach([](Floats& sum, int64_t) { sum = Splat(0.0F); });
  }
  HWY_INLINE void Add(auto lanes, const float* a, const float* b) {
    ForEach([&](Floats& sum, int64_t i) {
      sum = hn::MulAdd(lanes.Load(a + i), lanes.Load(b + i), sum);
    });
  }
};

class Depthwise {
 public:
  explicit Depthwise(const Convolution& convolution)
      : shape_(convolution),
        to_x_(convolution.result == kX),
        source_line_((to_x_ ? shape_.width.output : shape_.width.input) * shape_.channels),
        rows_(
            TermsAlong(shape_.height, to_x_, source_line_, shape_.width.window * shape_.channels)),
        columns_(TermsAlong(shape_.width, to_x_, shape_.channels, shape_.channels)) {}

  void operator()(const Launch& launch) const {
    const auto [x, weight, y] = shape_.Operands(launch);
    auto* taps = reinterpret_cast<float*>(launch.workspace.data());
    if (shape_.result == kWeight) return WeightGradient(x, y, taps, weight);
    ForEachWeight([&](int64_t stored, int64_t by_tap) { taps[by_tap] = weight[stored]; });
    ParallelFor(lines(), line_cost(), [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line)
        ConvolveLine(to_x_ ? y : x, taps, line, to_x_ ? x : y);
    });
  }

 private:
  int64_t lines() const { return shape_.samples * std::ssize(rows_); }
  int64_t line_length() const { return std::ssize(columns_) * shape_.channels; }
  int64_t line_cost() const { return line_length() * shape_.taps(); }
  // Where the source's sample for a line starts.
  int64_t SampleOf(int64_t line) const {
    return line / std::ssize(rows_) * (to_x_ ? shape_.height.output : shape_.height.input) *
           source_line_;
  }

  template <typename Visit>
  void ForEachWeight(Visit visit) const {
    for (int64_t tap = 0; tap < shape_.taps(); ++tap) {
      for (int64_t channel = 0; channel < shape_.channels; ++channel)
        visit(channel * shape_.taps() + tap, tap * shape_.channels + channel);
    }
  }

  HWY_FLATTEN void ConvolveLine(const float* source, const float* taps, int64_t line,
                                float* result) const {
    const Terms& rows = rows_[line % rows_.size()];
    source += SampleOf(line);
    result += line * line_length();
    for (const Terms& columns : columns_) {
      ForEachVectors(shape_.channels, [&]<int kVectors>(auto lanes) {
        Sums<kVectors> sums;
        for (const Term& row : rows) {
          for (const Term& column : columns)
            sums.Add(lanes, source + row.source + column.source, taps + row.tap + column.tap);
        }
        sums.ForEach([&](Floats sum, int64_t i) { lanes.Store(sum, result + i); });
      });
      result += shape_.channels;
    }
  }

  HWY_FLATTEN void AddLine(const float* x, const float* dy, int64_t line, float* taps) const {
    const WindowAxis width = shape_.width;
    const int64_t channels = shape_.channels;
    x += SampleOf(line);
    dy += line * line_length();
    for (int64_t tap = 0; tap < width.window; ++tap) {
      // The columns of y for which this tap lies inside x.
      const int64_t shift = width.InputAt(0, tap);
      const int64_t left = DivideRoundingUp(std::max<int64_t>(-shift, 0), width.stride);
      const int64_t right = std::min(
          DivideRoundingUp(std::max<int64_t>(width.input - shift, 0), width.stride), width.output);
      for (const Term& row : rows_[line % rows_.size()]) {
        float* total = taps + row.tap + tap * channels;
        ForEachVectors(channels, [&]<int kVectors>(auto lanes) {
          Sums<kVectors> sums;
          for (int64_t column = left; column < right; ++column) {
            sums.Add(lanes, x + row.source + (column * width.stride + shift) * channels,
                     dy + column * channels);
          }
          sums.ForEach([&](Floats sum, int64_t i) {
            lanes.Store(hn::Add(lanes.Load(total + i), sum), total + i);
          });
        });
      }
    }
  }

  // Each part adds up some lines in its own copy of the taps.
  void WeightGradient(const float* x, const float* dy, float* taps, float* dweight) const {
    const int64_t size = shape_.taps() * shape_.channels;
    const int parts = PartsFor(lines(), line_cost());
    RunParts(parts, [&](int part) {
      std::fill_n(taps + part * size, size, 0.0F);
      for (int64_t line = lines() * part / parts; line < lines() * (part + 1) / parts; ++line)
        AddLine(x, dy, line, taps + part * size);
    });
    ForEachWeight([&](int64_t stored, int64_t by_tap) {
      float sum = 0;
      for (int part = 0; part < parts; ++part) sum += taps[part * size + by_tap];
      dweight[stored] = sum;
    });
  }

  Convolution shape_;
  bool to_x_;
  int64_t source_line_;
  std::vector<Terms> rows_;
  std::vector<Terms> columns_;
};

Body Prepare(const Convolution& convolution) { return Depthwise(convolution); }

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(Prepare);
Body DepthwiseConvolution(const Convolution& convolution) {
  const int64_t bytes = convolution.taps() * convolution.channels * int64_t{sizeof(float)};
  if (bytes > WorkspaceBytes(DeviceKind::kCpu, 1)) return nullptr;
  return HWY_DYNAMIC_DISPATCH(Prepare)(convolution);
}
}  // namespace troupe
#endif
