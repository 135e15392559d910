#include "runtime/cpu/convolution.h"

#include <algorithm>

#include "job/kinds/images.h"
#include "job/kinds/products.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/matmul.h"

namespace troupe {
namespace {

using enum Convolution::Tensor;

// Each pixel of y comes from the same pixel of x.
bool IsPointwise(const Convolution& convolution) {
  return std::ranges::all_of(std::array{convolution.height, convolution.width}, [](auto axis) {
    return axis.window == 1 && axis.stride == 1 && axis.padding == 0;
  });
}

// A pointwise convolution is a matrix product of its operands as they lie.
KernelOrError NewPointwiseConvolution(const Convolution& convolution,
                                      const onednn::Handle<dnnl_engine>& engine, int threads) {
  const int64_t groups = convolution.groups;
  const int64_t channels = convolution.channels / groups;
  const int64_t outputs = convolution.outputs / groups;
  const Operand x = {.shape = {convolution.samples, groups, channels, convolution.input_pixels()}};
  const Operand weight = {.shape = {groups, outputs, channels}};
  const Operand y = {.shape = {convolution.samples, groups, outputs, convolution.input_pixels()}};
  if (convolution.result == kWeight) {
    return NewMatmul({ops::kMatmul({.transpose_b = true}), {y, x}, {weight}}, engine, threads);
  }
  const KernelSpec spec = convolution.result == kY
                              ? KernelSpec{ops::kMatmul({}), {weight, x}, {y}}
                              : KernelSpec{ops::kMatmul({.transpose_a = true}), {weight, y}, {x}};
  TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> matmul, NewMatmul(spec, engine, threads));
  return KernelFrom([matmul = std::move(matmul)](Launch launch) {
    const std::array weight_first = {launch.inputs[1], launch.inputs[0]};
    launch.inputs = weight_first;
    return matmul->Run(launch);
  });
}

// On a Zen 4 core, tiles lead or nearly tie on ResNet-50's other shapes. They lose up to five times
// where they reorder pixels that a stride then skips, and where dx has too few channels to fill a
// vector.
bool PrefersUnfolding(const Convolution& convolution) {
  constexpr int64_t kFewChannels = 4;
  if (convolution.groups > 1) return false;
  return convolution.taps() == 1 ||
         (convolution.result == kX && convolution.channels <= kFewChannels);
}

KernelOrError NewConvolution(const KernelSpec& spec, Convolution::Tensor result,
                             const onednn::Handle<dnnl_engine>& engine, int threads) {
  const Convolution convolution = {PlanConvolution(spec), result};
  if (convolution.empty()) return NewEmptyProduct(spec.outputs[0]);
  if (IsPointwise(convolution)) return NewPointwiseConvolution(convolution, engine, threads);
  if (PrefersUnfolding(convolution)) return NewUnfoldedConvolution(convolution);
  TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> tiled,
                          NewTiledConvolution(convolution, engine, threads));
  return tiled != nullptr ? std::move(tiled) : NewUnfoldedConvolution(convolution);
}

}  // namespace

void AddConvolutionKernels(KernelTable& table, int threads) {
  const auto engine = onednn::NewEngine();
  const auto add = [&](OpKind kind, Convolution::Tensor result) {
    table.Add(kind, [=](const KernelSpec& spec) -> KernelOrError {
      TROUPE_RETURN_IF_ERROR(engine.status());
      return NewConvolution(spec, result, *engine, threads);
    });
  };
  add(ops::kConv2d, kY);
  add(ops::kConv2dBackwardInput, kX);
  add(ops::kConv2dBackwardWeight, kWeight);
}

}  // namespace troupe
