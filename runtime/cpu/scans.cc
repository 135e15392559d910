// Kinds that walk along an axis in order: running sums, the first largest, and sampling.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <type_traits>

#include "job/kinds/reductions.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/reduction.h"
#include "runtime/kernels/sampler.h"

namespace troupe {
namespace {

// Calls visit(line, offset) for each line along the split's axis.
template <typename Visit>
void ParallelForEachLine(const AxisSplit& split, Visit visit) {
  ParallelFor(split.outer * split.inner, 2 * split.size, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      visit(line, line / split.inner * split.size * split.inner + line % split.inner);
    }
  });
}

Body CumulativeSum(const KernelSpec& spec) {
  const AxisSplit split = SplitAtAxis(spec.inputs[0].shape, spec.op.As<ops::Cumsum>().axis);
  const bool reverse = spec.op.As<ops::Cumsum>().reverse;
  const int64_t first = reverse ? (split.size - 1) * split.inner : 0;
  const int64_t stride = reverse ? -split.inner : split.inner;
  return WithNumberType(spec.inputs[0].dtype, [&]<typename T>(T) -> Body {
    return [=](const Launch& launch) {
      const T* x = launch.Input<T>(0);
      T* y = launch.Output<T>(0);
      ParallelForEachLine(split, [&](int64_t /*line*/, int64_t offset) {
        std::conditional_t<std::is_integral_v<T>, uint64_t, double> sum = 0;  // Unsigned, to wrap.
        for (int64_t i = 0, at = offset + first; i < split.size; ++i, at += stride) {
          sum += x[at];
          y[at] = static_cast<T>(sum);
        }
      });
    };
  });
}

// The first i below `count` with the largest value(i), or the first with NaN; 0 if there is none.
template <typename Value>
int64_t FirstLargest(int64_t count, Value value) {
  if (count == 0) return 0;
  int64_t position = 0;
  auto largest = value(0);
  if (std::isnan(largest)) return 0;
  for (int64_t i = 1; i < count; ++i) {
    const auto next = value(i);
    if (next <= largest) continue;
    if (std::isnan(next)) return i;
    largest = next;
    position = i;
  }
  return position;
}

Body Argmax(const KernelSpec& spec) {
  const AxisSplit split = SplitAtAxis(spec.inputs[0].shape, spec.op.As<ops::Axis>().axis);
  return WithNumberType(spec.inputs[0].dtype, [&]<typename T>(T) -> Body {
    return [split](const Launch& launch) {
      ParallelForEachLine(split, [&](int64_t line, int64_t offset) {
        const T* x = launch.Input<T>(0) + offset;
        launch.Output<int64_t>(0)[line] =
            FirstLargest(split.size, [&](int64_t i) { return x[i * split.inner]; });
      });
    };
  });
}

constexpr uint32_t kSignBit = 1U << 31U;

// Bits that are in the same order as the floats. NaN comes last.
uint32_t OrderedBits(float value) {
  if (std::isnan(value)) return ~0U;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits & kSignBit) == 0 ? bits | kSignBit : ~bits;
}

// The `rank`th largest, from 1. Finding it a byte at a time needs no copy of the values.
float LargestAtRank(std::span<const float> values, int64_t rank) {
  uint32_t found = 0;
  uint32_t known = 0;
  for (const uint32_t shift : {24U, 16U, 8U, 0U}) {
    std::array<int64_t, 256> counts = {};
    for (const float value : values) {
      const uint32_t bits = OrderedBits(value);
      if ((bits & known) == found) ++counts[bits >> shift & 0xFFU];
    }
    uint32_t digit = 0xFF;
    for (; rank > counts[digit]; --digit) rank -= counts[digit];
    found |= digit << shift;
    known |= 0xFFU << shift;
  }
  return std::bit_cast<float>((found & kSignBit) == 0 ? ~found : found & ~kSignBit);
}

Body Sample(const KernelSpec& spec) {
  return [sampler = PlanSampler(spec)](const Launch& launch) {
    constexpr float kNever = -std::numeric_limits<float>::infinity();
    const int64_t classes = sampler.classes;
    if (classes == 0) {
      std::fill_n(launch.Output<int64_t>(0), sampler.rows, 0);
      return;
    }
    ParallelFor(sampler.rows, 16 * classes, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const std::span logits(launch.Input<float>(0) + row * classes, classes);
        const float least = sampler.top_k > 0 ? LargestAtRank(logits, sampler.top_k) : kNever;
        const int64_t first =
            sampler.draws.LogicalIndex(row * classes, launch.counters->micro_batch);
        launch.Output<int64_t>(0)[row] = FirstLargest(classes, [&](int64_t i) {
          return logits[i] < least ? kNever
                                   : sampler.Score(logits[i], first + i, launch.counters->step);
        });
      }
    });
  };
}

}  // namespace

void AddScanKernels(KernelTable& table) {
  AddKernel(table, ops::kCumsum, CumulativeSum, {{kNumbers}, {kNumbers}});
  AddKernel(table, ops::kArgmax, Argmax, {{kNumbers}, {Only(DType::kI64)}});
  AddKernel(table, ops::kSample, Sample, {{kFloats}, {Only(DType::kI64)}});
}

}  // namespace troupe
