// Batch norm in the pieces between which ranks add up their sums. The local kinds run the same
// pieces one after another, so that both give the same bits on one rank.

#include <algorithm>
#include <cmath>
#include <vector>

#include "job/kinds/images.h"
#include "runtime/cuda/columns.cuh"
#include "runtime/cuda/families.h"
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
  // A channel's planes as packets, each of which lies in one plane.
  constexpr int64_t packets() const { return outer * DivideRoundingUp(inner, kPacket); }
  __device__ Lanes PacketAt(int64_t channel, int64_t packet) const {
    const int64_t in_plane = DivideRoundingUp(inner, kPacket);
    Lanes lanes = PacketOf(packet % in_plane, inner);
    lanes.first += (packet / in_plane * size + channel) * inner;
    return lanes;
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
};

// Each piece of work below gives a channel's numbers, and does a packet with those of its lanes.
struct Numbers {
  float mean = 0;
  float scale = 0;
  float offset = 0;
  float slope = 0;
};
using LaneNumbers = Numbers[kPacket];

// x with the statistics that normalise it.
struct Normal {
  float epsilon;
  FloatPointer x;
  const float* mean;
  const float* variance;

  __device__ float InverseDeviation(int64_t channel) const {
    return rsqrtf(variance[channel] + epsilon);
  }
};

// The terms of `channel_sum`. `mean` may be null.
struct Moments {
  static constexpr int kSums = 1;
  FloatPointer x;
  const float* mean;
  float factor;

  __device__ Numbers Of(int64_t channel) const { return {mean == nullptr ? 0 : mean[channel]}; }
  __device__ __forceinline__ void Add(const Lanes& lanes, const LaneNumbers& of,
                                      Packet* sums) const {
    const Packet values = lanes.Load(x);
    ForEachLane([&](int i) {
      const float centred = values.at[i] - of[i].mean;
      sums[0].at[i] += factor * centred * (mean == nullptr ? 1 : centred);
    });
  }
};

// The terms of the gradients of the weight and of the bias.
struct GradientTerms {
  static constexpr int kSums = 2;
  Normal normal;
  FloatPointer dy;

  __device__ Numbers Of(int64_t channel) const {
    return {normal.mean[channel], normal.InverseDeviation(channel)};
  }
  __device__ __forceinline__ void Add(const Lanes& lanes, const LaneNumbers& of,
                                      Packet* sums) const {
    const Packet x = lanes.Load(normal.x);
    const Packet gradients = lanes.Load(dy);
    ForEachLane([&](int i) {
      sums[0].at[i] += gradients.at[i] * ((x.at[i] - of[i].mean) * of[i].scale);
      sums[1].at[i] += gradients.at[i];
    });
  }
};

// What follows the norm in the same kernel. `addend` may be null.
struct Epilogue {
  FloatPointer addend;
  bool relu = false;
};

struct Apply {
  Normal normal;
  const float* weight;
  const float* bias;
  Epilogue epilogue;
  FloatPointer y;

  __device__ Numbers Of(int64_t channel) const {
    return {normal.mean[channel], weight[channel] * normal.InverseDeviation(channel),
            bias[channel]};
  }
  __device__ __forceinline__ void Write(const Lanes& lanes, const LaneNumbers& of) const {
    Packet values = lanes.Load(normal.x);
    const Packet addend = epilogue.addend ? lanes.Load(epilogue.addend) : Packet();
    ForEachLane([&](int i) {
      const float value = (values.at[i] - of[i].mean) * of[i].scale + of[i].offset + addend.at[i];
      values.at[i] = epilogue.relu && value < 0 ? 0 : value;
    });
    lanes.Store(values, y);
  }
};

// What reaches x through the statistics. Both are null when those are constants.
struct Feedback {
  const float* dweight;
  const float* dbias;
  float factor;
};

struct InputGradient {
  Normal normal;
  Feedback feedback;
  FloatPointer dy;
  const float* weight;
  FloatPointer dx;

  __device__ Numbers Of(int64_t channel) const {
    const float inverse = normal.InverseDeviation(channel);
    if (feedback.dweight == nullptr) return {0, weight[channel] * inverse};
    return {normal.mean[channel], weight[channel] * inverse,
            feedback.factor * feedback.dbias[channel],
            feedback.factor * feedback.dweight[channel] * inverse};
  }
  __device__ __forceinline__ void Write(const Lanes& lanes, const LaneNumbers& of) const {
    Packet gradients = lanes.Load(dy);
    const Packet x = feedback.dweight != nullptr ? lanes.Load(normal.x) : Packet();
    ForEachLane([&](int i) {
      const float explained = (x.at[i] - of[i].mean) * of[i].slope + of[i].offset;
      gradients.at[i] = (gradients.at[i] - explained) * of[i].scale;
    });
    lanes.Store(gradients, dx);
  }
};

// With the channels last, a thread keeps to the same ones.

template <typename Work>
__device__ __forceinline__ void FindNumbers(const Work& work, const Strip& strip, LaneNumbers& of) {
  ForEachLane([&](int i) {
    if (i < strip.columns.count) of[i] = work.Of(strip.columns.first + i);
  });
}

template <typename Work>
__global__ void WriteRows(ColumnTiling tiling, Work work) {
  ForEachStrip(tiling, [&](const Strip& strip) {
    LaneNumbers of;
    FindNumbers(work, strip, of);
    strip.ForEachRow([&](const Lanes& lanes) { work.Write(lanes, of); });
  });
}

template <typename Work>
__global__ void SumRows(ColumnTiling tiling, Work work, SumTargets targets) {
  ForEachStrip(tiling, [&](const Strip& strip) {
    LaneNumbers of;
    FindNumbers(work, strip, of);
    Packet sums[Work::kSums];
    strip.ForEachRow([&](const Lanes& lanes) { work.Add(lanes, of, sums); });
#pragma unroll
    for (int sum = 0; sum < Work::kSums; ++sum) strip.StoreSums(sums[sum], targets.of[sum]);
  });
}

// With the channels first, a thread takes a packet of pixels.

template <typename Work>
__global__ void WritePlanes(Channels channels, Work work) {
  ForEachPacket(channels.elements(), [&](const Lanes& lanes) {
    LaneNumbers of;
    channels.ForEachChannel(lanes, [&](int i, int64_t channel) { of[i] = work.Of(channel); });
    work.Write(lanes, of);
  });
}

// The Source for one of the work's sums.
template <typename Work>
struct PlaneTerms {
  using Value = float;
  Channels channels;
  Work work;
  int sum;

  __device__ float operator()(int64_t channel, int64_t packet) const {
    const Lanes lanes = channels.PacketAt(channel, packet);
    LaneNumbers of;
    const Numbers numbers = work.Of(channel);
    ForEachLane([&](int i) { of[i] = numbers; });
    Packet sums[Work::kSums];
    work.Add(lanes, of, sums);
    const Packet terms = sum == 0 ? sums[0] : sums[Work::kSums - 1];
    float total = 0;
    ForEachLane([&](int i) { total += i < lanes.count ? terms.at[i] : 0; });
    return total;
  }
};

template <typename Work>
class Writer {
 public:
  explicit Writer(const Channels& channels) : channels_(channels) {}

  absl::Status Run(const Launch& launch, const Work& work) const {
    if (channels_.inner != 1 || channels_.outer == 0)
      return planes_.Start(*launch.stream, BlocksForPackets(channels_.elements()), channels_, work);
    const ColumnTiling tiling(1, channels_.outer, channels_.size);
    return rows_.Start(*launch.stream, tiling.blocks(), tiling, work);
  }

 private:
  Channels channels_;
  GpuFunction<Channels, Work> planes_{WritePlanes<Work>};
  GpuFunction<ColumnTiling, Work> rows_{WriteRows<Work>};
};

template <typename Work>
class Summer {
 public:
  explicit Summer(const Channels& channels)
      : channels_(channels),
        planes_(channels.size, channels.packets(), Adjacent::kTerms),
        columns_(ColumnTiling(1, channels.outer, channels.size)) {}

  absl::Status Run(const Launch& launch, const Work& work, const SumTargets& results) const {
    if (channels_.inner == 1) {
      return columns_.Run(launch, results, [&](const SumTargets& targets) {
        return rows_.Start(*launch.stream, columns_.tiling().blocks(), columns_.tiling(), work,
                           targets);
      });
    }
    for (int sum = 0; sum < Work::kSums; ++sum) {
      TROUPE_RETURN_IF_ERROR(
          planes_.Run(*launch.stream, launch.workspace, {channels_, work, sum}, results.of[sum]));
    }
    return absl::OkStatus();
  }

 private:
  Channels channels_;
  Reducer<Plus, PlaneTerms<Work>> planes_;
  ColumnSums columns_;
  GpuFunction<ColumnTiling, Work, SumTargets> rows_{SumRows<Work>};
};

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
        moments_(channels_),
        gradient_terms_(channels_),
        apply_(channels_),
        input_gradient_(channels_) {}

  const Channels& channels() const { return channels_; }
  FloatPointer Input(const Launch& launch, size_t index) const {
    return float_operands_.Input(launch, index);
  }
  // Turns a sum over the shard into a mean.
  float MeanFactor() const {
    return 1 / static_cast<float>(std::max<int64_t>(channels_.terms(), 1));
  }
  Normal NormalOf(FloatPointer x, const float* mean, const float* variance) const {
    return {epsilon_, x, mean, variance};
  }

  absl::Status Sum(const Launch& launch, FloatPointer x, const float* mean, float factor,
                   float* sums) const {
    return moments_.Run(launch, {x, mean, factor}, {{sums}});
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
    return apply_.Run(launch, {normal, launch.Input<float>(1), launch.Input<float>(2), epilogue,
                               float_operands_.Output(launch, 0)});
  }

  // dy is input 0.
  absl::Status SumGradients(const Launch& launch, const Normal& normal, float* dweight,
                            float* dbias) const {
    return gradient_terms_.Run(launch, {normal, Input(launch, 0)}, {{dweight, dbias}});
  }

  // dy and the weight are inputs 0 and 2, and dx is output 0.
  absl::Status PassGradient(const Launch& launch, const Normal& normal,
                            const Feedback& feedback) const {
    return input_gradient_.Run(launch, {normal, feedback, Input(launch, 0), launch.Input<float>(2),
                                        float_operands_.Output(launch, 0)});
  }

 private:
  FloatOperands float_operands_;
  Channels channels_;
  float epsilon_;
  Summer<Moments> moments_;
  Summer<GradientTerms> gradient_terms_;
  Writer<Apply> apply_;
  Writer<InputGradient> input_gradient_;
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
