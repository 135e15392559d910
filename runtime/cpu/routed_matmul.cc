// The products of a mixture of experts. Each expert's rows are copied together in the workspace, as
// many at a time as fit, and multiplied there.

#include <algorithm>
#include <span>

#include "job/kinds/cpu_workspace.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/routed_geometry.h"

namespace troupe {
namespace {

// Some rows of one expert, with room for their copies from both tensors that have rows.
struct Chunk {
  std::span<const int64_t> rows;
  float* deep = nullptr;           // [rows, depth]
  float* wide = nullptr;           // [rows, columns]
  std::span<std::byte> workspace;  // For the product.

  // Calls visit(row in the chunk, row in the tensor).
  template <typename Visit>
  void ForEachRow(int64_t width, Visit visit) const {
    ParallelFor(std::ssize(rows), width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) visit(row, rows[row]);
    });
  }
  void Collect(const float* tensor, int64_t width, float* copy) const {
    ForEachRow(width, [&](int64_t row, int64_t source) {
      std::copy_n(tensor + source * width, width, copy + row * width);
    });
  }
};

// Calls visit(expert of the shard, chunk), with each expert's rows in order.
template <typename Visit>
absl::Status ForEachChunk(const RoutedGeometry& sizes, const Launch& launch, Visit visit) {
  if (sizes.depth == 0 || sizes.columns == 0) return absl::OkStatus();
  const std::span<std::byte> product = launch.workspace.first(TeamSize() * kProductThreadBytes);
  const std::span<std::byte> rest = launch.workspace.subspan(product.size());
  const int64_t room = std::ssize(rest) / RoutedRowBytes(sizes.depth, sizes.columns);
  if (room == 0) return Refusal("a row of routed_matmul is larger than the CPU's workspace");
  auto* rows = reinterpret_cast<int64_t*>(rest.data());
  auto* deep = reinterpret_cast<float*>(rows + room);
  for (int64_t expert = 0; expert < sizes.experts; ++expert) {
    for (int64_t row = 0; row < sizes.rows;) {
      int64_t count = 0;
      for (; row < sizes.rows && count < room; ++row) {
        if (IntegerAt(launch.inputs[2], sizes.id_dtype, row) == sizes.first_expert + expert)
          rows[count++] = row;
      }
      if (count == 0) break;
      visit(expert, Chunk{std::span(rows, count), deep, deep + room * sizes.depth, product});
    }
  }
  return absl::OkStatus();
}

absl::Status Forward(const RoutedGeometry& sizes, int64_t kernel, const Launch& launch) {
  const int64_t depth = sizes.depth;
  const int64_t columns = sizes.columns;
  auto* y = launch.Output<float>(0);
  for (int64_t row = 0; row < sizes.rows; ++row) {
    const int64_t id = IntegerAt(launch.inputs[2], sizes.id_dtype, row);
    if (id < 0 || id >= sizes.all_experts) RecordFault(launch, kernel, id);
    if (id < sizes.first_expert || id >= sizes.first_expert + sizes.experts || depth == 0)
      std::fill_n(y + row * columns, columns, 0.0F);
  }
  return ForEachChunk(sizes, launch, [&](int64_t expert, const Chunk& chunk) {
    chunk.Collect(launch.Input<float>(0), depth, chunk.deep);
    const MatrixLayout weights = sizes.transpose_b ? MatrixLayout{1, depth} : MatrixLayout{columns};
    MultiplyInBlocks({std::ssize(chunk.rows), columns, depth, {depth}, weights, {columns}},
                     chunk.deep, launch.Input<float>(1) + expert * depth * columns, chunk.wide,
                     chunk.workspace);
    chunk.ForEachRow(columns, [&](int64_t row, int64_t target) {
      std::copy_n(chunk.wide + row * columns, columns, y + target * columns);
    });
  });
}

absl::Status BackwardWeight(const RoutedGeometry& sizes, const Launch& launch) {
  const int64_t depth = sizes.depth;
  const int64_t columns = sizes.columns;
  const auto matrix = [&](int64_t expert) {
    return launch.Output<float>(0) + expert * depth * columns;
  };
  int64_t written = 0;  // The experts whose gradient has a value.
  TROUPE_RETURN_IF_ERROR(ForEachChunk(sizes, launch, [&](int64_t expert, const Chunk& chunk) {
    const bool adds = expert < written;
    if (!adds) std::fill(matrix(written), matrix(expert), 0.0F);
    written = expert + 1;
    chunk.Collect(launch.Input<float>(0), depth, chunk.deep);
    chunk.Collect(launch.Input<float>(1), columns, chunk.wide);
    MultiplyInBlocks(
        {depth, columns, std::ssize(chunk.rows), {1, depth}, {columns}, {columns}, adds},
        chunk.deep, chunk.wide, matrix(expert), chunk.workspace);
  }));
  std::fill(matrix(written), matrix(sizes.experts), 0.0F);
  return absl::OkStatus();
}

}  // namespace

void AddRoutedMatmulKernels(KernelTable& table) {
  const OperandTypes types = {.inputs = {kFloats, kFloats, kIntegers}};
  table.Add(ops::kRoutedMatmul, types, [](const KernelSpec& spec) {
    return KernelFrom([sizes = RoutedGeometry(spec), id = spec.id](const Launch& launch) {
      return Forward(sizes, id, launch);
    });
  });
  table.Add(ops::kRoutedMatmulBackwardWeight, types, [](const KernelSpec& spec) {
    return KernelFrom([sizes = RoutedGeometry(spec)](const Launch& launch) {
      return BackwardWeight(sizes, launch);
    });
  });
}

}  // namespace troupe
