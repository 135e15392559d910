// Batch norm in the pieces between which ranks add up their sums. The local kinds run the same
// pieces one after another, so that both give the same bits on one rank.

#include <algorithm>
#include <cmath>
#include <vector>

#include "job/kinds/images.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/packet.cuh"
#include "runtime/cuda/reducer.cuh"
#include "runtime/kernels/reduction.h"

namespace troupe::cuda {
namespace {

// x as [outer, size, inner], which is [samples, channels, pixels], or with its channels last
// [samples and pixels, channels, 1].
struct Channels : AxisSplit {
  Channels(const Operand& x, bool last)
      : AxisSplit(last ? SplitAtLastAxis(x.shape) : SplitAtAxis(x.shape, 1)) {}

  constexpr int64_t terms() const { return outer * inner; }  // Of one channel.
  constexpr int64_t elements() const { return terms() * size; }
  __device__ int64_t At(int64_t channel, int64_t term) const {
    if (inner == 1) return term * size + channel;
    return (term / inner * size + channel) * inner + term % inner;
  }

  // Calls visit(lane, channel), and divides only for the first.
  template <typename Visit>
  __device__ __forceinline__ void ForEachChannel(const Lanes& lanes, Visit visit) const {
    int64_t pixel = lanes.first % inner;
    int64_t channel = lanes.first / inner % size;
    ForEachLane([&](int lane) {
      visit(lane, channel);
      if (++pixel < inner) return;
      pixel = 0;
      if (++channel == size) channel = 0;
    });
  }

  template <typename Source>
  Reducer<Plus, Source> Summer() const {
    return {size, terms(), inner == 1 ? Adjacent::kOutputs : Adjacent::kTerms};
  }
};

// The terms of `channel_sum`. `mean` may be null.
struct Moments {
  using Value = float;
  Channels channels;
  FloatPointer x;
  const float* mean;
  float factor;

  __device__ float operator()(int64_t channel, int64_t term) const {
    const float value = x[channels.At(channel, term)];
    if (mean == nullptr) return factor * value;
    return factor * (value - mean[channel]) * (value - mean[channel]);
  }
};

// x with the statistics that normalise it.
struct Normal {
  Channels channels;
  float epsilon;
  FloatPointer x;
  const float* mean;
  const float* variance;

  __device__ float InverseDeviation(int64_t channel) const {
    return rsqrtf(variance[channel] + epsilon);
  }
  __device__ float Of(float value, int64_t channel) const {
    return (value - mean[channel]) * InverseDeviation(channel);
  }
};

// The terms of the weight's gradient.
struct WeightTerms {
  using Value = float;
  Normal normal;
  FloatPointer dy;

  __device__ float operator()(int64_t channel, int64_t term) const {
    const int64_t element = normal.channels.At(channel, term);
    return dy[element] * normal.Of(normal.x[element], channel);
  }
};

// What follows the norm in the same kernel. `addend` may be null.
struct Epilogue {
  FloatPointer addend;
  bool relu = false;
};

__global__ void Apply(Normal normal, const float* __restrict__ weight,
                      const float* __restrict__ bias, Epilogue epilogue, FloatPointer y) {
  ForEachPacket(normal.channels.elements(), [&](const Lanes& lanes) {
    Packet values = lanes.Load(normal.x);
    const Packet addend = epilogue.addend ? lanes.Load(epilogue.addend) : Packet();
    normal.channels.ForEachChannel(lanes, [&](int i, int64_t channel) {
      const float value =
          normal.Of(values.at[i], channel) * weight[channel] + bias[channel] + addend.at[i];
      values.at[i] = epilogue.relu && value < 0 ? 0 : value;
    });
    lanes.Store(values, y);
  });
}

// What reaches x through the statistics. Both are null when those are constants.
struct Feedback {
  const float* dweight;
  const float* dbias;
  float factor;
};

__global__ void InputGradient(Normal normal, Feedback feedback, FloatPointer dy,
                              const float* __restrict__ weight, FloatPointer dx) {
  ForEachPacket(normal.channels.elements(), [&](const Lanes& lanes) {
    Packet gradients = lanes.Load(dy);
    const Packet x = feedback.dweight != nullptr ? lanes.Load(normal.x) : Packet();
    normal.channels.ForEachChannel(lanes, [&](int i, int64_t channel) {
      if (feedback.dweight != nullptr) {
        gradients.at[i] -=
            feedback.factor *
            (feedback.dbias[channel] + normal.Of(x.at[i], channel) * feedback.dweight[channel]);
      }
      gradients.at[i] *= weight[channel] * normal.InverseDeviation(channel);
    });
    lanes.Store(gradients, dx);
  });
}

// y = kept * y + added * x. x may be null, for 0.
__global__ void Blend(int64_t count, float kept, float added, const float* __restrict__ x,
                      float* __restrict__ y) {
  ForEachElement(count, [&](int64_t i) {
    const float term = x == nullptr ? 0 : x[i];
    // One bad batch must not spoil a running average for good.
    if (isfinite(term)) y[i] = kept * y[i] + added * term;
  });
}

// The pieces, for one shape of x.
class BatchNorm {
 public:
  BatchNorm(const KernelSpec& spec, size_t x_input, const ops::BatchNorm& settings)
      : float_operands_(spec),
        channels_(spec.inputs[x_input], settings.channels_last),
        epsilon_(static_cast<float>(settings.eps)),
        moments_(channels_.Summer<Moments>()),
        weight_terms_(channels_.Summer<WeightTerms>()) {}

  const Channels& channels() const { return channels_; }
  FloatPointer Input(const Launch& launch, size_t index) const {
    return float_operands_.Input(launch, index);
  }
  // Turns a sum over the shard into a mean.
  float MeanFactor() const {
    return 1 / static_cast<float>(std::max<int64_t>(channels_.terms(), 1));
  }
  Normal NormalOf(FloatPointer x, const float* mean, const float* variance) const {
    return {channels_, epsilon_, x, mean, variance};
  }

  absl::Status Sum(const Launch& launch, FloatPointer x, const float* mean, float factor,
                   float* sums) const {
    return moments_.Run(*launch.stream, launch.workspace, {channels_, x, mean, factor}, sums);
  }

  // The variance is that of centred values, which keeps its precision.
  absl::StatusOr<Normal> Measure(const Launch& launch, FloatPointer x, float* mean,
                                 float* variance) const {
    TROUPE_RETURN_IF_ERROR(Sum(launch, x, nullptr, MeanFactor(), mean));
    TROUPE_RETURN_IF_ERROR(Sum(launch, x, mean, MeanFactor(), variance));
    return NormalOf(x, mean, variance);
  }

  // The weight and the bias are inputs 1 and 2, and y is output 0.
  absl::Status Normalize(const Launch& launch, const Normal& normal, Epilogue epilogue = {}) const {
    return apply_.Start(*launch.stream, BlocksForPackets(channels_.elements()), normal,
                        launch.Input<float>(1), launch.Input<float>(2), epilogue,
                        float_operands_.Output(launch, 0));
  }

  // dy is input 0.
  absl::Status SumGradients(const Launch& launch, const Normal& normal, float* dweight,
                            float* dbias) const {
    const FloatPointer dy = Input(launch, 0);
    TROUPE_RETURN_IF_ERROR(Sum(launch, dy, nullptr, 1, dbias));
    return weight_terms_.Run(*launch.stream, launch.workspace, {normal, dy}, dweight);
  }

  // dy and the weight are inputs 0 and 2, and dx is output 0.
  absl::Status PassGradient(const Launch& launch, const Normal& normal,
                            const Feedback& feedback) const {
    return input_gradient_.Start(*launch.stream, BlocksForPackets(channels_.elements()), normal,
                                 feedback, Input(launch, 0), launch.Input<float>(2),
                                 float_operands_.Output(launch, 0));
  }

 private:
  FloatOperands float_operands_;
  Channels channels_;
  float epsilon_;
  Reducer<Plus, Moments> moments_;
  Reducer<Plus, WeightTerms> weight_terms_;
  GpuFunction<Normal, const float*, const float*, Epilogue, FloatPointer> apply_{Apply};
  GpuFunction<Normal, Feedback, FloatPointer, const float*, FloatPointer> input_gradient_{
      InputGradient};
};

KernelOrError NewChannelSum(const KernelSpec& spec) {
  const auto op = spec.op.As<ops::ChannelSum>();
  const auto factor = static_cast<float>(op.factor);
  return KernelFrom(
      [=, norm = BatchNorm(spec, 0, {.channels_last = op.channels_last})](const Launch& launch) {
        return norm.Sum(launch, norm.Input(launch, 0), launch.Input<float>(op.mean), factor,
                        launch.Output<float>(0));
      });
}

KernelOrError NewApply(const KernelSpec& spec) {
  const auto op = spec.op.As<ops::BatchNormApply>();
  return KernelFrom(
      [=, norm = BatchNorm(spec, 0, {op.eps, op.channels_last})](const Launch& launch) {
        const Normal normal =
            norm.NormalOf(norm.Input(launch, 0), launch.Input<float>(3), launch.Input<float>(4));
        return norm.Normalize(
            launch, normal,
            {op.addend ? norm.Input(launch, op.addend.index) : FloatPointer(), op.relu});
      });
}

KernelOrError NewSums(const KernelSpec& spec) {
  return KernelFrom(
      [norm = BatchNorm(spec, 1, spec.op.As<ops::BatchNorm>())](const Launch& launch) {
        const Normal normal =
            norm.NormalOf(norm.Input(launch, 1), launch.Input<float>(2), launch.Input<float>(3));
        return norm.SumGradients(launch, normal, launch.Output<float>(0), launch.Output<float>(1));
      });
}

KernelOrError NewInputGradient(const KernelSpec& spec) {
  const auto op = spec.op.As<ops::BatchNormInputGradient>();
  const auto factor = static_cast<float>(op.factor);
  return KernelFrom([=,
                     norm = BatchNorm(spec, 1, {op.eps, op.channels_last})](const Launch& launch) {
    const Normal normal =
        norm.NormalOf(norm.Input(launch, 1), launch.Input<float>(3), launch.Input<float>(4));
    return norm.PassGradient(
        launch, normal, {launch.Input<float>(op.dweight), launch.Input<float>(op.dbias), factor});
  });
}

KernelOrError NewLocal(const KernelSpec& spec) {
  const GpuFunction blend(Blend);
  const BatchNorm norm(spec, 0, spec.op.As<ops::BatchNorm>());
  const int64_t count = norm.channels().size;
  const auto terms = static_cast<float>(norm.channels().terms());
  const float share = static_cast<float>(spec.inputs[0].shape[0]) /
                      static_cast<float>(std::max<int64_t>(spec.inputs[0].logical_shape[0], 1));
  const float unbiased_share = terms > 1 ? share * terms / (terms - 1) : share;
  return KernelFrom([=](const Launch& launch) {
    auto* mean = launch.Output<float>(1);
    auto* variance = launch.Output<float>(2);
    TROUPE_ASSIGN_OR_RETURN(const Normal normal,
                            norm.Measure(launch, norm.Input(launch, 0), mean, variance));
    TROUPE_RETURN_IF_ERROR(norm.Normalize(launch, normal));
    const int64_t blocks = BlocksForElements(count);
    TROUPE_RETURN_IF_ERROR(blend.Start(*launch.stream, blocks, count, share, 0, nullptr, mean));
    return blend.Start(*launch.stream, blocks, count, unbiased_share, 0, nullptr, variance);
  });
}

KernelOrError NewLocalBackward(const KernelSpec& spec) {
  return KernelFrom([norm = BatchNorm(spec, 1, spec.op.As<ops::BatchNorm>())](Launch launch) {
    const int64_t count = norm.channels().size;
    TROUPE_ASSIGN_OR_RETURN(void* scratch,
                            TakeScratch(launch.workspace, 2 * count * sizeof(float)));
    auto* mean = static_cast<float*>(scratch);
    TROUPE_ASSIGN_OR_RETURN(const Normal normal,
                            norm.Measure(launch, norm.Input(launch, 1), mean, mean + count));
    auto* dweight = launch.Output<float>(1);
    auto* dbias = launch.Output<float>(2);
    TROUPE_RETURN_IF_ERROR(norm.SumGradients(launch, normal, dweight, dbias));
    return norm.PassGradient(launch, normal, {dweight, dbias, norm.MeanFactor()});
  });
}

KernelOrError NewMovingAverage(const KernelSpec& spec) {
  const GpuFunction blend(Blend);
  const int64_t count = ElementCount(spec.outputs[0].shape);
  const double momentum = spec.op.As<ops::MovingAverage>().momentum;
  const auto kept = static_cast<float>(1 - momentum);
  const auto added = static_cast<float>(momentum * spec.op.As<ops::MovingAverage>().factor);
  return KernelFrom([=](const Launch& launch) {
    return blend.Start(*launch.stream, BlocksForElements(count), count, kept, added,
                       launch.Input<float>(0), launch.Output<float>(0));
  });
}

}  // namespace

void AddBatchNormKernels(KernelTable& table) {
  const std::vector<DTypeSet> one_image = {kF32OrBF16, kFloats};
  const std::vector<DTypeSet> two_images = {kF32OrBF16, kF32OrBF16, kFloats};
  table.Add(ops::kChannelSum, {one_image}, NewChannelSum);
  table.Add(ops::kBatchNormApply,
            {{kF32OrBF16, kFloats, kFloats, kFloats, kFloats, kF32OrBF16}, one_image}, NewApply);
  table.Add(ops::kBatchNormSums, {two_images}, NewSums);
  table.Add(ops::kBatchNormInputGradient, {two_images, one_image}, NewInputGradient);
  table.Add(ops::kLocalBatchNorm, {one_image, one_image}, NewLocal);
  table.Add(ops::kLocalBatchNormBackward, {two_images, one_image}, NewLocalBackward);
  table.Add(ops::kMovingAverage, NewMovingAverage);
}

}  // namespace troupe::cuda
