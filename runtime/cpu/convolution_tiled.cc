// oneDNN's convolutions are fast only in layouts of their own choice, and whole tensors in those
// would not fit the workspace. So the work is cut into tiles, of some samples and one part of the
// channels, whose operands are reordered into the workspace and whose result is reordered out.

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "base/buffer.h"
#include "job/kinds/device_kind.h"
#include "runtime/cpu/convolution.h"

namespace troupe {
namespace {

using enum Convolution::Tensor;
using onednn::Description;
using onednn::Handle;
using onednn::Layout;
using onednn::Primitive;

constexpr std::array kTensors = {kX, kWeight, kY};

// As oneDNN takes them: a weight has an axis for its groups.
std::array<Shape, 3> Shapes(const Convolution& convolution) {
  const WindowAxis& height = convolution.height;
  const WindowAxis& width = convolution.width;
  const int64_t groups = convolution.groups;
  Shape weight = {convolution.outputs / groups, convolution.channels / groups, height.window,
                  width.window};
  if (groups > 1) weight.insert(weight.begin(), groups);
  return {Shape{convolution.samples, convolution.channels, height.input, width.input}, weight,
          Shape{convolution.samples, convolution.outputs, height.output, width.output}};
}

// The DNNL_ARG_ constant of each tensor.
std::array<int, 3> Arguments(Convolution::Tensor result) {
  if (result == kX) return {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST};
  if (result == kWeight) return {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST};
  return {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST};
}

absl::StatusOr<Description> Describe(const Convolution& tile, const Handle<dnnl_engine>& engine) {
  const std::array<Shape, 3> shapes = Shapes(tile);
  TROUPE_ASSIGN_OR_RETURN(const Layout x, onednn::AnyLayout(shapes[kX]));
  TROUPE_ASSIGN_OR_RETURN(const Layout weight, onednn::AnyLayout(shapes[kWeight]));
  TROUPE_ASSIGN_OR_RETURN(const Layout y, onednn::AnyLayout(shapes[kY]));
  TROUPE_ASSIGN_OR_RETURN(const auto settings, onednn::Settings(false));
  const dnnl_dims_t strides = {tile.height.stride, tile.width.stride};
  const dnnl_dims_t gaps = {tile.height.dilation - 1, tile.width.dilation - 1};
  const dnnl_dims_t padding = {tile.height.padding, tile.width.padding};
  const auto make = [&](auto create, auto... arguments) {
    return onednn::Make(create, dnnl_primitive_desc_destroy, engine.get(), arguments...,
                        settings.get());
  };
  constexpr dnnl_alg_kind_t kDirect = dnnl_convolution_direct;
  TROUPE_ASSIGN_OR_RETURN(auto handle, make(dnnl_convolution_forward_primitive_desc_create,
                                            dnnl_forward_training, kDirect, x.get(), weight.get(),
                                            nullptr, y.get(), strides, gaps, padding, padding));
  if (tile.result == kX) {
    TROUPE_ASSIGN_OR_RETURN(
        handle, make(dnnl_convolution_backward_data_primitive_desc_create, kDirect, x.get(),
                     weight.get(), y.get(), strides, gaps, padding, padding, handle.get()));
  } else if (tile.result == kWeight) {
    TROUPE_ASSIGN_OR_RETURN(handle, make(dnnl_convolution_backward_weights_primitive_desc_create,
                                         kDirect, x.get(), weight.get(), nullptr, y.get(), strides,
                                         gaps, padding, padding, handle.get()));
  }
  return Description{engine, handle};
}

// oneDNN falls back on plain loops, or on unfolding whole images.
bool IsFast(const Description& description) {
  const char* name = "";
  dnnl_primitive_desc_query(description.handle.get(), dnnl_query_impl_info_str, 0,
                            static_cast<void*>(&name));
  const std::string_view text = name;
  return text.starts_with("jit") || text.starts_with("brg");
}

// How the work is cut. All tiles have one shape, so that one primitive serves them.
struct Tiling {
  Convolution tile;
  int64_t parts = 1;
  // Elements from one part of the channels to the next, by tensor.
  std::array<int64_t, 3> part_strides = {};
};

// Cuts the groups if there are several, and otherwise the channels of the result, so that no part
// has to add to another's.
std::optional<Tiling> CutChannels(const Convolution& whole, int64_t parts) {
  constexpr int64_t kVectorChannels = 16;
  Tiling tiling = {whole, parts};
  Convolution& tile = tiling.tile;
  const bool cuts_x = whole.groups > 1 || whole.result == kX;
  const bool cuts_y = whole.groups > 1 || whole.result != kX;
  if (whole.groups > 1) {
    if (whole.groups % parts != 0) return std::nullopt;
    tile.groups /= parts;
  }
  if (parts > 1 && (cuts_y ? whole.outputs : whole.channels) % (parts * kVectorChannels) != 0) {
    return std::nullopt;
  }
  if (cuts_x) {
    tile.channels /= parts;
    tiling.part_strides[kX] = tile.channels * tile.input_pixels();
  }
  if (cuts_y) {
    tile.outputs /= parts;
    tiling.part_strides[kY] = tile.outputs * tile.output_pixels();
  }
  tiling.part_strides[kWeight] = cuts_y ? tile.outputs * tile.depth() : tile.depth();
  return tiling;
}

// Where each tensor's tile starts in the workspace, then the scratchpad, and then where that ends.
using Offsets = std::array<int64_t, 5>;
constexpr size_t kScratchpad = 3;

Offsets Place(const Description& description, Convolution::Tensor result) {
  Offsets offsets = {};
  for (const auto tensor : kTensors) {
    const int64_t bytes = description.BytesOf(Arguments(result)[tensor]);
    offsets[tensor + 1] = offsets[tensor] + RoundUp(bytes, kBufferAlignment);
  }
  offsets.back() = offsets[kScratchpad] + description.BytesOf(DNNL_ARG_SCRATCHPAD);
  return offsets;
}

absl::StatusOr<Primitive> PrepareReorder(const Handle<dnnl_engine>& engine,
                                         const_dnnl_memory_desc_t from, const_dnnl_memory_desc_t to,
                                         bool accumulate) {
  TROUPE_ASSIGN_OR_RETURN(const auto settings, onednn::Settings(accumulate));
  TROUPE_ASSIGN_OR_RETURN(
      const auto handle,
      onednn::Make(dnnl_reorder_primitive_desc_create, dnnl_primitive_desc_destroy, from,
                   engine.get(), to, engine.get(), settings.get()));
  return Primitive::Prepare({engine, handle}, {DNNL_ARG_FROM, DNNL_ARG_TO});
}

class TiledConvolution final : public Kernel {
 public:
  static KernelOrError Prepare(const Convolution& whole, const Tiling& tiling,
                               const Description& description) {
    auto kernel = std::make_unique<TiledConvolution>();
    kernel->whole_ = whole;
    kernel->tiling_ = tiling;
    kernel->offsets_ = Place(description, whole.result);
    const std::array<int, 3> arguments = Arguments(whole.result);
    TROUPE_ASSIGN_OR_RETURN(kernel->convolve_,
                            Primitive::Prepare(description, {arguments[kX], arguments[kWeight],
                                                             arguments[kY], DNNL_ARG_SCRATCHPAD}));
    for (const auto tensor : kTensors) {
      const Shape shape = Shapes(tiling.tile)[tensor];
      Shape strides = RowMajorStrides(Shapes(whole)[tensor]);
      if (strides.size() > shape.size()) strides.erase(strides.begin());  // A tile of one group.
      TROUPE_ASSIGN_OR_RETURN(const Layout plain, onednn::StridedLayout(shape, strides));
      const_dnnl_memory_desc_t from = plain.get();
      const_dnnl_memory_desc_t to = description.LayoutOf(arguments[tensor]);
      if (tensor == whole.result) std::swap(from, to);
      TROUPE_ASSIGN_OR_RETURN(kernel->reorders_[tensor],
                              PrepareReorder(description.engine, from, to, false));
      if (tensor == kWeight && whole.result == kWeight) {
        TROUPE_ASSIGN_OR_RETURN(kernel->add_, PrepareReorder(description.engine, from, to, true));
      }
    }
    return kernel;
  }

  absl::Status Run(const Launch& launch) override {
    for (int64_t part = 0; part < tiling_.parts; ++part) {
      for (int64_t sample = 0; sample < whole_.samples; sample += tiling_.tile.samples) {
        TROUPE_RETURN_IF_ERROR(RunTile(launch, part, sample));
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::Status RunTile(const Launch& launch, int64_t part, int64_t sample) const {
    const auto slot = [&](size_t index) { return launch.workspace.data() + offsets_[index]; };
    const Convolution::Tensor result = whole_.result;
    std::array<float*, 3> plain = whole_.Operands(launch);
    plain[kX] += sample * whole_.channels * whole_.input_pixels();
    plain[kY] += sample * whole_.outputs * whole_.output_pixels();
    for (const auto tensor : kTensors) {
      plain[tensor] += part * tiling_.part_strides[tensor];
      // The weight stays in its slot for all the samples.
      if (tensor == result || (tensor == kWeight && sample > 0)) continue;
      TROUPE_RETURN_IF_ERROR(reorders_[tensor].Run({plain[tensor], slot(tensor)}));
    }
    TROUPE_RETURN_IF_ERROR(convolve_.Run({slot(kX), slot(kWeight), slot(kY), slot(kScratchpad)}));
    const Primitive& store = result == kWeight && sample > 0 ? add_ : reorders_[result];
    return store.Run({slot(result), plain[result]});
  }

  Convolution whole_;
  Tiling tiling_;
  Offsets offsets_ = {};
  Primitive convolve_;
  std::array<Primitive, 3> reorders_;  // Into the workspace, or for the result out of it.
  Primitive add_;                      // Adds later samples' share of a weight's gradient.
};

}  // namespace

KernelOrError NewTiledConvolution(const Convolution& convolution, const Handle<dnnl_engine>& engine,
                                  int threads) {
  const onednn::ScopedTeamSize team(threads);
  const int64_t room = WorkspaceBytes(DeviceKind::kCpu, threads);
  for (int64_t parts = 1; parts <= std::max(convolution.channels, convolution.outputs); ++parts) {
    std::optional<Tiling> tiling = CutChannels(convolution, parts);
    if (!tiling.has_value()) continue;
    Convolution& tile = tiling->tile;
    const int64_t weight_bytes = tile.outputs * tile.depth() * SizeOf(DType::kF32);
    const int64_t sample_bytes =
        (tile.channels * tile.input_pixels() + tile.outputs * tile.output_pixels()) *
        SizeOf(DType::kF32);
    if (weight_bytes > room / 3) continue;  // It would crowd out the samples that it serves.
    tile.samples = std::min(convolution.samples, (room - weight_bytes) / sample_bytes);
    for (; tile.samples > 0; --tile.samples) {
      if (convolution.samples % tile.samples != 0) continue;
      const absl::StatusOr<Description> description = Describe(tile, engine);
      if (!description.ok() || !IsFast(*description)) return nullptr;
      if (Place(*description, tile.result).back() <= room) {
        return TiledConvolution::Prepare(convolution, *tiling, *description);
      }
    }
  }
  return nullptr;
}

}  // namespace troupe
