// Each thread takes a tile of the result at a time, and widens the factors' tiles in its part of
// the workspace. BF16 then saves memory and traffic, but no arithmetic.

#include <algorithm>
#include <atomic>

#include "job/kinds/device_kind.h"
#include "runtime/cpu/matmul.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/matmul_widened.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

void CopyRows(FloatPointer from, int64_t from_stride, int64_t rows, int64_t columns,
              FloatPointer to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; ++row) {
    CopyFloats(from + row * from_stride, columns, to + row * to_stride);
  }
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
namespace {

HWY_EXPORT(CopyRows);

constexpr int64_t kTile = 400;
constexpr int64_t kThreadBytes = WorkspaceBytes(DeviceKind::kCpu, 1);
static_assert(3 * kTile * kTile * sizeof(float) <= kThreadBytes);

// A range of rows or columns.
struct Span {
  int64_t first;
  int64_t count;
  int64_t whole;

  // Number `index` of the equal tiles that cover `whole`.
  static Span OfTile(int64_t index, int64_t whole) {
    const int64_t size = DivideRoundingUp(whole, TilesOf(whole));
    return {index * size, std::min(size, whole - index * size), whole};
  }
  static int64_t TilesOf(int64_t whole) { return DivideRoundingUp(whole, kTile); }
};

// Copies a tile as it is stored, and returns the length of the copy's rows.
int64_t WidenTile(FloatPointer matrix, Span rows, Span columns, bool transposed, float* tile) {
  if (transposed) std::swap(rows, columns);
  HWY_DYNAMIC_DISPATCH(CopyRows)(matrix + (rows.first * columns.whole + columns.first),
                                 columns.whole, rows.count, columns.count, {tile}, columns.count);
  return columns.count;
}

dnnl_status_t MultiplyTile(const Gemm& gemm, FloatPointer a, FloatPointer b, FloatPointer y,
                           Span rows, Span columns, bool accumulate, float* scratch) {
  float* a_tile = scratch;
  float* b_tile = a_tile + kTile * kTile;
  float* y_tile = b_tile + kTile * kTile;
  if (accumulate) WidenTile(y, rows, columns, false, y_tile);
  for (int64_t index = 0; index < Span::TilesOf(gemm.k); ++index) {
    const Span depth = Span::OfTile(index, gemm.k);
    const int64_t a_stride = WidenTile(a, rows, depth, gemm.transpose_a, a_tile);
    const int64_t b_stride = WidenTile(b, depth, columns, gemm.transpose_b, b_tile);
    const dnnl_status_t status =
        dnnl_sgemm(gemm.transpose_a ? 'T' : 'N', gemm.transpose_b ? 'T' : 'N', rows.count,
                   columns.count, depth.count, 1, a_tile, a_stride, b_tile, b_stride,
                   accumulate || index > 0 ? 1 : 0, y_tile, columns.count);
    if (status != dnnl_success) return status;
  }
  HWY_DYNAMIC_DISPATCH(CopyRows)({y_tile}, columns.count, rows.count, columns.count,
                                 y + (rows.first * gemm.n + columns.first), gemm.n);
  return dnnl_success;
}

}  // namespace

absl::Status MultiplyWidened(const Gemm& gemm, FloatPointer a, FloatPointer b, FloatPointer y,
                             bool accumulate, std::span<std::byte> workspace) {
  const int64_t down = Span::TilesOf(gemm.m);
  const int64_t across = Span::TilesOf(gemm.n);
  const int64_t tiles = gemm.batch * down * across;
  const int parts = std::min(PartsFor(tiles, gemm.k * std::min(gemm.n, kTile)),
                             static_cast<int>(workspace.size() / kThreadBytes));
  std::atomic<dnnl_status_t> result = dnnl_success;
  RunParts(parts, [&](int part) {
    auto* scratch = reinterpret_cast<float*>(&workspace[part * kThreadBytes]);
    for (int64_t tile = part; tile < tiles; tile += parts) {
      const int64_t matrix = tile / across / down;
      const dnnl_status_t status =
          MultiplyTile(gemm, a + matrix * gemm.a_stride, b + matrix * gemm.b_stride,
                       y + matrix * gemm.y_stride, Span::OfTile(tile / across % down, gemm.m),
                       Span::OfTile(tile % across, gemm.n), accumulate, scratch);
      if (status != dnnl_success) result = status;
    }
  });
  return onednn::Check(result);
}

}  // namespace troupe
#endif
