// Layer norm, and RMS norm, which is layer norm that takes the mean to be zero.

#include <algorithm>
#include <cmath>

#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/reduction.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/normalization.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

// The mean of term(lanes) over a row.
template <typename Term>
HWY_INLINE float MeanOver(int64_t width, Term term) {
  return static_cast<float>(SumOver(0, width, term) * (1.0 / static_cast<double>(width)));
}

template <bool kCentred>
Body Normalize(const KernelSpec& spec) {
  const AxisSplit split = SplitAtLastAxis(spec.inputs[0].shape);
  const auto epsilon = static_cast<float>(spec.attributes.Real("eps"));
  return [=](const Launch& launch) {
    ParallelFor(split.outer, 2 * split.size, [&](int64_t begin, int64_t end) {
      const int64_t width = split.size;
      const auto* weight = launch.Input<float>(1);
      const auto* bias = launch.inputs.size() > 2 ? launch.Input<float>(2) : nullptr;
      auto* means = kCentred ? launch.Output<float>(1) : nullptr;
      auto* inverse_deviations = launch.Output<float>(kCentred ? 2 : 1);
      for (int64_t row = begin; row < end; ++row) {
        const float* x = launch.Input<float>(0) + row * width;
        float* y = launch.Output<float>(0) + row * width;
        const float mean =
            kCentred ? MeanOver(width, [=](auto lanes) { return lanes.Load(x); }) : 0;
        const auto centred = [=](auto lanes) { return hn::Sub(lanes.Load(x), Splat(mean)); };
        const float variance =
            MeanOver(width, [=](auto lanes) { return hn::Mul(centred(lanes), centred(lanes)); });
        const float inverse_deviation = 1 / std::sqrt(variance + epsilon);
        ForEachVector(0, width, [=](auto lanes) {
          const Floats normal = hn::Mul(centred(lanes), Splat(inverse_deviation));
          const Floats shift = bias != nullptr ? lanes.Load(bias) : Splat(0.0F);
          lanes.Store(hn::MulAdd(normal, lanes.Load(weight), shift), y);
        });
        if (kCentred) means[row] = mean;
        inverse_deviations[row] = inverse_deviation;
      }
    });
  };
}

// The inputs of a backward kernel.
template <bool kCentred>
struct Saved {
  int64_t width;
  const float* dy;
  const float* x;
  const float* weight;
  const float* means;
  const float* inverse_deviations;

  // `column` is where `lanes` counts from.
  HWY_INLINE Floats OutputGradient(int64_t row, int64_t column, auto lanes) const {
    return lanes.Load(dy + row * width + column);
  }
  HWY_INLINE Floats Normal(int64_t row, int64_t column, auto lanes) const {
    Floats value = lanes.Load(x + row * width + column);
    if (kCentred) value = hn::Sub(value, Splat(means[row]));
    return hn::Mul(value, Splat(inverse_deviations[row]));
  }
};

template <bool kCentred>
void InputGradient(Saved<kCentred> saved, int64_t begin, int64_t end, float* dx) {
  for (int64_t row = begin; row < end; ++row) {
    const auto gradient = [&](auto lanes) {
      return hn::Mul(saved.OutputGradient(row, 0, lanes), lanes.Load(saved.weight));
    };
    const Floats mean = Splat(kCentred ? MeanOver(saved.width, gradient) : 0);
    const Floats projection = Splat(MeanOver(saved.width, [&](auto lanes) {
      return hn::Mul(gradient(lanes), saved.Normal(row, 0, lanes));
    }));
    const Floats factor = Splat(saved.inverse_deviations[row]);
    ForEachVector(0, saved.width, [&](auto lanes) {
      const Floats along = hn::MulAdd(saved.Normal(row, 0, lanes), projection, mean);
      lanes.Store(hn::Mul(hn::Sub(gradient(lanes), along), factor), dx + row * saved.width);
    });
  }
}

// Columns [begin, end) of dweight, and of dbias if it is not null.
template <bool kCentred>
void ParameterGradients(Saved<kCentred> saved, int64_t rows, int64_t begin, int64_t end,
                        float* dweight, float* dbias) {
  for (int64_t column = begin; column < end; column += kColumnTile) {
    const int64_t columns = std::min(kColumnTile, end - column);
    const auto dy = [=](int64_t row, auto lanes) {
      return saved.OutputGradient(row, column, lanes);
    };
    const auto product = [=](int64_t row, auto lanes) {
      return hn::Mul(dy(row, lanes), saved.Normal(row, column, lanes));
    };
    ReduceColumns<Addition>(0, rows, columns, product, dweight + column);
    if (dbias != nullptr) ReduceColumns<Addition>(0, rows, columns, dy, dbias + column);
  }
}

template <bool kCentred>
Body NormalizeBackward(const KernelSpec& spec) {
  return [split = SplitAtLastAxis(spec.inputs[0].shape)](const Launch& launch) {
    const Saved<kCentred> saved = {split.size,
                                   launch.Input<float>(0),
                                   launch.Input<float>(1),
                                   launch.Input<float>(2),
                                   kCentred ? launch.Input<float>(3) : nullptr,
                                   launch.Input<float>(kCentred ? 4 : 3)};
    ParallelFor(split.outer, 2 * split.size, [&](int64_t begin, int64_t end) {
      InputGradient(saved, begin, end, launch.Output<float>(0));
    });
    ParallelFor(split.size, split.outer, [&](int64_t begin, int64_t end) {
      ParameterGradients(saved, split.outer, begin, end, launch.Output<float>(1),
                         launch.outputs.size() > 2 ? launch.Output<float>(2) : nullptr);
    });
  };
}

void AddKernels(KernelTable& table) {
  AddKernel(table, "layer_norm", Normalize<true>);
  AddKernel(table, "layer_norm_backward", NormalizeBackward<true>);
  AddKernel(table, "rms_norm", Normalize<false>);
  AddKernel(table, "rms_norm_backward", NormalizeBackward<false>);
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddNormalizationKernels(KernelTable& table) { HWY_DYNAMIC_DISPATCH(AddKernels)(table); }
}  // namespace troupe
#endif
