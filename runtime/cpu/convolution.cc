#include "runtime/cpu/convolution.h"

#include <algorithm>

#include "job/kinds/device_kind.h"
#include "job/kinds/images.h"
#include "runtime/cpu/families.h"

namespace troupe {
namespace {

using enum Convolution::Tensor;

Body Choose(const KernelSpec& spec, const Convolution& convolution, int threads) {
  constexpr int64_t kFewestTiles = 16;
  if (convolution.empty()) return Zeros(spec.outputs[0]);
  if (convolution.channels_last && convolution.channels == convolution.groups &&
      convolution.outputs == convolution.groups) {
    if (Body depthwise = DepthwiseConvolution(convolution)) return depthwise;
  }
  WinogradWorkspace winograd =
      WinogradWorkspaceOf(spec.op.As<ops::Convolution>(), convolution.samples, convolution.channels,
                          convolution.outputs);
  if (winograd.tiles > 0) {
    // The memory limit may have left less than the plan asked for.
    const int64_t room =
        spec.workspace_bytes.value_or(0) - WorkspaceBytes(DeviceKind::kCpu, threads);
    winograd.tiles = std::min(winograd.tiles, (room - winograd.weight_bytes) / winograd.tile_bytes);
    if (winograd.tiles >= kFewestTiles) return WinogradConvolution(convolution, winograd);
  }
  return UnfoldedConvolution(convolution);
}

}  // namespace

void AddConvolutionKernels(KernelTable& table, int threads, bool multiplies_bf16) {
  const auto add = [&](OpKind kind, Convolution::Tensor result) {
    table.Add(kind, [=](const KernelSpec& spec) -> KernelOrError {
      const bool rounds = multiplies_bf16 && spec.op.As<ops::Convolution>().mode.bf16;
      return KernelFromBody(Choose(spec, {PlanConvolution(spec), result, rounds}, threads));
    });
  };
  add(ops::kConv2d, kY);
  add(ops::kConv2dBackwardInput, kX);
  add(ops::kConv2dBackwardWeight, kWeight);
}

}  // namespace troupe
