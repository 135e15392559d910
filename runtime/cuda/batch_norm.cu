// Batch norm in the pieces between which ranks add up their sums. The local kinds run the same
// pieces one after another, so that both give the same bits on one rank.

#include <algorithm>
#include <cmath>

#include "runtime/cuda/families.h"
#include "runtime/cuda/reducer.cuh"
#include "runtime/kernels/reduction.h"

namespace troupe::cuda {
namespace {

// x as [outer, size, inner], which is [samples, channels, pixels].
struct Channels : AxisSplit {
  explicit Channels(const Operand& x) : AxisSplit(SplitAtAxis(x.shape, 1)) {}

  constexpr int64_t terms() const { return outer * inner; }  // Of one channel.
  constexpr int64_t elements() const { return terms() * size; }
  __device__ int64_t Of(int64_t element) const { return element / inner % size; }
  __device__ int64_t At(int64_t channel, int64_t term) const {
    return (term / inner * size + channel) * inner + term % inner;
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
  const float* x;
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
  const float* x;
  const float* mean;
  const float* variance;

  __device__ float InverseDeviation(int64_t channel) const {
    return 1 / sqrtf(variance[channel] + epsilon);
  }
  __device__ float At(int64_t element, int64_t channel) const {
    return (x[element] - mean[channel]) * InverseDeviation(channel);
  }
};

// The terms of the weight's gradient.
struct WeightTerms {
  using Value = float;
  Normal normal;
  const float* dy;

  __device__ float operator()(int64_t channel, int64_t term) const {
    const int64_t element = normal.channels.At(channel, term);
    return dy[element] * normal.At(element, channel);
  }
};

// What follows the norm in the same kernel. `addend` may be null.
struct Epilogue {
  const float* addend = nullptr;
  bool relu = false;
};

__global__ void Apply(Normal normal, const float* __restrict__ weight,
                      const float* __restrict__ bias, Epilogue epilogue, float* __restrict__ y) {
  ForEachElement(normal.channels.elements(), [&](int64_t i) {
    const int64_t channel = normal.channels.Of(i);
    float value = normal.At(i, channel) * weight[channel] + bias[channel];
    if (epilogue.addend != nullptr) value += epilogue.addend[i];
    y[i] = epilogue.relu && value < 0 ? 0 : value;
  });
}

// What reaches x through the statistics. Both are null when those are constants.
struct Feedback {
  const float* dweight;
  const float* dbias;
  float factor;
};

__global__ void InputGradient(Normal normal, Feedback feedback, const float* __restrict__ dy,
                              const float* __restrict__ weight, float* __restrict__ dx) {
  ForEachElement(normal.channels.elements(), [&](int64_t i) {
    const int64_t channel = normal.channels.Of(i);
    float gradient = dy[i];
    if (feedback.dweight != nullptr) {
      gradient -= feedback.factor *
                  (feedback.dbias[channel] + normal.At(i, channel) * feedback.dweight[channel]);
    }
    dx[i] = weight[channel] * normal.InverseDeviation(channel) * gradient;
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
  BatchNorm(const KernelSpec& spec, size_t x_input)
      : channels_(spec.inputs[x_input]),
        epsilon_(static_cast<float>(spec.attributes.Real("eps"))),
        moments_(channels_.Summer<Moments>()),
        weight_terms_(channels_.Summer<WeightTerms>()) {}

  const Channels& channels() const { return channels_; }
  // Turns a sum over the shard into a mean.
  float MeanFactor() const {
    return 1 / static_cast<float>(std::max<int64_t>(channels_.terms(), 1));
  }
  Normal NormalOf(const float* x, const float* mean, const float* variance) const {
    return {channels_, epsilon_, x, mean, variance};
  }

  absl::Status Sum(const Launch& launch, const float* x, const float* mean, float factor,
                   float* sums) const {
    return moments_.Run(*launch.stream, launch.workspace, {channels_, x, mean, factor}, sums);
  }

  // The variance is that of centred values, which keeps its precision.
  absl::StatusOr<Normal> Measure(const Launch& launch, const float* x, float* mean,
                                 float* variance) const {
    TROUPE_RETURN_IF_ERROR(Sum(launch, x, nullptr, MeanFactor(), mean));
    TROUPE_RETURN_IF_ERROR(Sum(launch, x, mean, MeanFactor(), variance));
    return NormalOf(x, mean, variance);
  }

  // The weight and the bias are inputs 1 and 2, and y is output 0.
  absl::Status Normalize(const Launch& launch, const Normal& normal, Epilogue epilogue = {}) const {
    return apply_.Start(*launch.stream, BlocksForElements(channels_.elements()), normal,
                        launch.Input<float>(1), launch.Input<float>(2), epilogue,
                        launch.Output<float>(0));
  }

  // dy is input 0.
  absl::Status SumGradients(const Launch& launch, const Normal& normal, float* dweight,
                            float* dbias) const {
    const auto* dy = launch.Input<float>(0);
    TROUPE_RETURN_IF_ERROR(Sum(launch, dy, nullptr, 1, dbias));
    return weight_terms_.Run(*launch.stream, launch.workspace, {normal, dy}, dweight);
  }

  // dy and the weight are inputs 0 and 2, and dx is output 0.
  absl::Status PassGradient(const Launch& launch, const Normal& normal,
                            const Feedback& feedback) const {
    return input_gradient_.Start(*launch.stream, BlocksForElements(channels_.elements()), normal,
                                 feedback, launch.Input<float>(0), launch.Input<float>(2),
                                 launch.Output<float>(0));
  }

 private:
  Channels channels_;
  float epsilon_;
  Reducer<Plus, Moments> moments_;
  Reducer<Plus, WeightTerms> weight_terms_;
  GpuFunction<Normal, const float*, const float*, Epilogue, float*> apply_{Apply};
  GpuFunction<Normal, Feedback, const float*, const float*, float*> input_gradient_{InputGradient};
};

const float* OptionalInput(const Launch& launch, size_t index) {
  return index < launch.inputs.size() ? launch.Input<float>(index) : nullptr;
}

KernelOrError NewChannelSum(const KernelSpec& spec) {
  const auto factor = static_cast<float>(spec.attributes.Real("factor"));
  return KernelFrom([=, norm = BatchNorm(spec, 0)](const Launch& launch) {
    return norm.Sum(launch, launch.Input<float>(0), OptionalInput(launch, 1), factor,
                    launch.Output<float>(0));
  });
}

KernelOrError NewApply(const KernelSpec& spec) {
  const bool relu = spec.attributes.Flag("relu");
  return KernelFrom([=, norm = BatchNorm(spec, 0)](const Launch& launch) {
    const Normal normal =
        norm.NormalOf(launch.Input<float>(0), launch.Input<float>(3), launch.Input<float>(4));
    return norm.Normalize(launch, normal, {OptionalInput(launch, 5), relu});
  });
}

KernelOrError NewSums(const KernelSpec& spec) {
  return KernelFrom([norm = BatchNorm(spec, 1)](const Launch& launch) {
    const Normal normal =
        norm.NormalOf(launch.Input<float>(1), launch.Input<float>(2), launch.Input<float>(3));
    return norm.SumGradients(launch, normal, launch.Output<float>(0), launch.Output<float>(1));
  });
}

KernelOrError NewInputGradient(const KernelSpec& spec) {
  const auto factor = static_cast<float>(spec.attributes.Real("factor"));
  return KernelFrom([=, norm = BatchNorm(spec, 1)](const Launch& launch) {
    const Normal normal =
        norm.NormalOf(launch.Input<float>(1), launch.Input<float>(3), launch.Input<float>(4));
    return norm.PassGradient(launch, normal,
                             {OptionalInput(launch, 5), OptionalInput(launch, 6), factor});
  });
}

KernelOrError NewLocal(const KernelSpec& spec) {
  const GpuFunction blend(Blend);
  const BatchNorm norm(spec, 0);
  const int64_t count = norm.channels().size;
  const auto terms = static_cast<float>(norm.channels().terms());
  const float share = static_cast<float>(norm.channels().outer) /
                      static_cast<float>(std::max<int64_t>(spec.inputs[0].logical_shape[0], 1));
  const float unbiased_share = terms > 1 ? share * terms / (terms - 1) : share;
  return KernelFrom([=](const Launch& launch) {
    auto* mean = launch.Output<float>(1);
    auto* variance = launch.Output<float>(2);
    TROUPE_ASSIGN_OR_RETURN(const Normal normal,
                            norm.Measure(launch, launch.Input<float>(0), mean, variance));
    TROUPE_RETURN_IF_ERROR(norm.Normalize(launch, normal));
    const int64_t blocks = BlocksForElements(count);
    TROUPE_RETURN_IF_ERROR(blend.Start(*launch.stream, blocks, count, share, 0, nullptr, mean));
    return blend.Start(*launch.stream, blocks, count, unbiased_share, 0, nullptr, variance);
  });
}

KernelOrError NewLocalBackward(const KernelSpec& spec) {
  return KernelFrom([norm = BatchNorm(spec, 1)](Launch launch) {
    const int64_t count = norm.channels().size;
    TROUPE_ASSIGN_OR_RETURN(void* scratch,
                            TakeScratch(launch.workspace, 2 * count * sizeof(float)));
    auto* mean = static_cast<float*>(scratch);
    TROUPE_ASSIGN_OR_RETURN(const Normal normal,
                            norm.Measure(launch, launch.Input<float>(1), mean, mean + count));
    auto* dweight = launch.Output<float>(1);
    auto* dbias = launch.Output<float>(2);
    TROUPE_RETURN_IF_ERROR(norm.SumGradients(launch, normal, dweight, dbias));
    return norm.PassGradient(launch, normal, {dweight, dbias, norm.MeanFactor()});
  });
}

KernelOrError NewMovingAverage(const KernelSpec& spec) {
  const GpuFunction blend(Blend);
  const int64_t count = ElementCount(spec.outputs[0].shape);
  const double momentum = spec.attributes.Real("momentum");
  const auto kept = static_cast<float>(1 - momentum);
  const auto added = static_cast<float>(momentum * spec.attributes.Real("factor"));
  return KernelFrom([=](const Launch& launch) {
    return blend.Start(*launch.stream, BlocksForElements(count), count, kept, added,
                       launch.Input<float>(0), launch.Output<float>(0));
  });
}

}  // namespace

void AddBatchNormKernels(KernelTable& table) {
  table.Add("channel_sum", NewChannelSum);
  table.Add("batch_norm_apply", NewApply);
  table.Add("batch_norm_sums", NewSums);
  table.Add("batch_norm_input_gradient", NewInputGradient);
  table.Add("local_batch_norm", NewLocal);
  table.Add("local_batch_norm_backward", NewLocalBackward);
  table.Add("moving_average", NewMovingAverage);
}

}  // namespace troupe::cuda
