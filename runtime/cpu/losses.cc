// Cross-entropy over a shard of the classes, and the counts that go with it.

#include "job/kinds/losses.h"

#include <algorithm>
#include <cmath>

#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/losses.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

// What a loss kernel knows of its labels, and of its shard of the classes.
struct Labels {
  size_t input;
  DType dtype;
  int64_t count;
  int64_t ignored;
  FloatOperands float_operands;
  int64_t row_length = 0;  // The classes, and any padding.
  int64_t classes = 0;
  int64_t first_class = 0;
  int64_t all_classes = 0;
  double smoothing;

  // The logits, if the kind has any, come just before the labels.
  Labels(const KernelSpec& spec, size_t index)
      : input(index),
        dtype(spec.inputs[index].dtype),
        count(ElementCount(spec.inputs[index].shape)),
        ignored(spec.op.As<ops::CrossEntropy>().ignore_index),
        float_operands(spec),
        smoothing(spec.op.As<ops::CrossEntropy>().label_smoothing) {
    if (index == 0) return;
    const Operand& logits = spec.inputs[index - 1];
    row_length = logits.shape.back();
    classes = spec.op.As<ops::CrossEntropy>().classes.value_or(row_length);
    first_class = logits.start.back();
    all_classes = spec.op.As<ops::CrossEntropy>().classes.value_or(logits.logical_shape.back());
  }

  int64_t At(const Launch& launch, int64_t row) const {
    return IntegerAt(launch.inputs[input], dtype, row);
  }
  FloatPointer Logits(const Launch& launch, int64_t row) const {
    return float_operands.Input(launch, input - 1) + row * row_length;
  }
  void RecordFaults(const Launch& launch, int64_t kernel) const {
    for (int64_t row = 0; row < count; ++row) {
      const int64_t label = At(launch, row);
      if (label != ignored && !Counts(label)) RecordFault(launch, kernel, label);
    }
  }
  bool Counts(int64_t label) const { return label != ignored && label >= 0 && label < all_classes; }
  bool InShard(int64_t label) const {
    return label >= first_class && label < first_class + classes;
  }
  // The share of the target that smoothing gives to every class.
  double Floor() const { return smoothing / static_cast<double>(all_classes); }
};

Body CrossEntropySum(const KernelSpec& spec) {
  return [labels = Labels(spec, 1), id = spec.id](const Launch& launch) {
    double sum = 0;
    for (int64_t row = 0; row < labels.count; ++row) {
      const int64_t label = labels.At(launch, row);
      if (label == labels.ignored) continue;
      if (!labels.Counts(label)) RecordFault(launch, id, label);
      if (!labels.InShard(label)) continue;
      const FloatPointer logits = labels.Logits(launch, row);
      sum += double{launch.Input<float>(2)[row]} - logits[label - labels.first_class];
    }
    *launch.Output<float>(0) = static_cast<float>(sum);
  };
}

// This shard's part of one row's loss.
double TokenLoss(const Labels& labels, int64_t label, FloatPointer logits, float log_sum_exp) {
  if (!labels.Counts(label)) return 0;
  double loss = 0;
  if (labels.InShard(label)) {
    loss = (1 - labels.smoothing) * (double{log_sum_exp} - logits[label - labels.first_class]);
  }
  if (labels.smoothing == 0) return loss;
  const auto surprise = [=](auto lanes) { return hn::Sub(Splat(log_sum_exp), lanes.Load(logits)); };
  return loss + labels.Floor() * SumOver(0, labels.classes, surprise);
}

Body CrossEntropyTokens(const KernelSpec& spec) {
  return [labels = Labels(spec, 1), id = spec.id](const Launch& launch) {
    labels.RecordFaults(launch, id);
    const int64_t cost = labels.smoothing == 0 ? 1 : labels.classes;
    ParallelFor(labels.count, cost, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const FloatPointer logits = labels.Logits(launch, row);
        launch.Output<float>(0)[row] = static_cast<float>(
            TokenLoss(labels, labels.At(launch, row), logits, launch.Input<float>(2)[row]));
      }
    });
  };
}

// dy is input 0, and the gradient is output 0, which may be the logits themselves.
void WriteGradient(const Labels& labels, const Launch& launch, int64_t row, int64_t dy_stride,
                   float log_sum_exp) {
  const FloatPointer logits = labels.Logits(launch, row);
  const FloatPointer dlogits = labels.float_operands.Output(launch, 0) + row * labels.row_length;
  const int64_t label = labels.At(launch, row);
  const int64_t written = labels.Counts(label) ? labels.classes : 0;
  const float dy = launch.Input<float>(0)[row * dy_stride];
  const auto floor = static_cast<float>(labels.Floor());
  const bool holds_label = labels.Counts(label) && labels.InShard(label);
  const float chosen = holds_label ? logits[label - labels.first_class] : 0;
  ForEachVector(0, written, [=](auto lanes) {
    const Floats probability = Exponential(hn::Sub(lanes.Load(logits), Splat(log_sum_exp)));
    lanes.Store(hn::Mul(hn::Sub(probability, Splat(floor)), Splat(dy)), dlogits);
  });
  ForEachVector(written, labels.row_length, [=](auto lanes) { lanes.Store(Splat(0.0F), dlogits); });
  if (!holds_label) return;
  const auto target = static_cast<float>(1 - labels.smoothing) + floor;
  dlogits.Set(label - labels.first_class, (std::exp(chosen - log_sum_exp) - target) * dy);
}

int64_t GradientStride(const KernelSpec& spec) {
  return ElementCount(spec.inputs[0].shape) == 1 ? 0 : 1;
}

Body CrossEntropyBackward(const KernelSpec& spec) {
  return [labels = Labels(spec, 2), dy_stride = GradientStride(spec)](const Launch& launch) {
    ParallelFor(labels.count, 2 * labels.classes, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        WriteGradient(labels, launch, row, dy_stride, launch.Input<float>(3)[row]);
      }
    });
  };
}

// A row stays in the cache from its first reading to its last.
Body CrossEntropyAndGradient(const KernelSpec& spec) {
  return [labels = Labels(spec, 2), dy_stride = GradientStride(spec),
          id = spec.id](const Launch& launch) {
    labels.RecordFaults(launch, id);
    ParallelFor(labels.count, 4 * labels.classes, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const FloatPointer logits = labels.Logits(launch, row);
        const float log_sum_exp = LogSumExpOf(logits, labels.classes);
        launch.Output<float>(1)[row] =
            static_cast<float>(TokenLoss(labels, labels.At(launch, row), logits, log_sum_exp));
        WriteGradient(labels, launch, row, dy_stride, log_sum_exp);
      }
    });
  };
}

Body CountLabels(const KernelSpec& spec) {
  return [labels = Labels(spec, 0)](const Launch& launch) {
    int64_t count = 0;
    for (int64_t row = 0; row < labels.count; ++row) {
      if (labels.At(launch, row) != labels.ignored) ++count;
    }
    *launch.Output<int64_t>(0) = count;
  };
}

// As in PyTorch's argmax, NaN is the largest value.
bool IsFirstLargest(FloatPointer row, int64_t size, int64_t position) {
  const float value = row[position];
  if (std::isnan(value)) {
    return SumOver(0, position, [&](auto lanes) {
             return hn::IfThenElseZero(hn::IsNaN(lanes.Load(row)), Splat(1.0F));
           }) == 0;
  }
  const auto unless = [](auto holds) { return hn::IfThenZeroElse(holds, Splat(1.0F)); };
  const auto below = [&](auto lanes) { return unless(hn::Lt(lanes.Load(row), Splat(value))); };
  const auto at_most = [&](auto lanes) { return unless(hn::Le(lanes.Load(row), Splat(value))); };
  return SumOver(0, position, below) == 0 && SumOver(position, size, at_most) == 0;
}

Body CountCorrect(const KernelSpec& spec) {
  return [labels = Labels(spec, 1)](const Launch& launch) {
    const double total = ParallelSum(labels.count, labels.classes, [&](int64_t begin, int64_t end) {
      double count = 0;
      for (int64_t row = begin; row < end; ++row) {
        const int64_t label = labels.At(launch, row);
        const FloatPointer logits = labels.Logits(launch, row);
        if (labels.Counts(label) && IsFirstLargest(logits, labels.classes, label)) ++count;
      }
      return count;
    });
    *launch.Output<int64_t>(0) = static_cast<int64_t>(total);
  };
}

Body MeanDivisor(const KernelSpec& /*spec*/) {
  return [](const Launch& launch) {
    *launch.Output<float>(0) = static_cast<float>(std::max<int64_t>(*launch.Input<int64_t>(0), 1));
  };
}

void AddKernels(KernelTable& table) {
  constexpr DTypeSet kCount = Only(DType::kI64);
  AddKernel(table, ops::kCrossEntropySum, CrossEntropySum, {{kF32OrBF16, kIntegers, kFloats}});
  AddKernel(table, ops::kCrossEntropyTokens, CrossEntropyTokens,
            {{kF32OrBF16, kIntegers, kFloats}});
  AddKernel(table, ops::kCrossEntropyBackward, CrossEntropyBackward,
            {{kFloats, kF32OrBF16, kIntegers, kFloats}, {kF32OrBF16}});
  AddKernel(table, ops::kCrossEntropyAndGradient, CrossEntropyAndGradient,
            {{kFloats, kF32OrBF16, kIntegers}, {kF32OrBF16, kFloats}});
  AddKernel(table, ops::kCountLabels, CountLabels, {{kIntegers}, {kCount}});
  AddKernel(table, ops::kCountCorrect, CountCorrect, {{kF32OrBF16, kIntegers}, {kCount}});
  AddKernel(table, ops::kMeanDivisor, MeanDivisor, {{kCount}});
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddLossKernels(KernelTable& table) { HWY_DYNAMIC_DISPATCH(AddKernels)(table); }
}  // namespace troupe
#endif
