#include "runtime/kernels/matmul_plan.h"

#include <algorithm>
#include <array>
#include <utility>

#include "job/kinds/products.h"
#include "runtime/kernels/broadcast.h"
#include "runtime/kernels/strided_loop.h"

namespace troupe {
namespace {

enum Matrix : uint8_t { kA, kB, kY };
using BatchLoop = StridedLoop<3>;

// Walks the matrices of a, b and y. Along an axis that y sums, its stride is 0.
BatchLoop LeadingAxes(const std::array<Shape, 3>& shapes) {
  const size_t axes = std::max({shapes[kA].size(), shapes[kB].size(), shapes[kY].size()});
  Shape leading(axes - 2, 1);
  std::array<Shape, 3> strides;
  for (const Matrix matrix : {kA, kB, kY}) {
    const Shape& shape = shapes[matrix];
    strides[matrix] = BroadcastStrides(shape, axes);
    for (size_t axis = 0; axis + 2 < shape.size(); ++axis) {
      int64_t& size = leading[axes - shape.size() + axis];
      size = std::max(size, shape[axis]);
    }
  }
  return Coalesce<3>(leading, strides);
}

// Removes an axis from the loop, and returns its size.
int64_t TakeAxis(BatchLoop& loop, int axis) {
  loop.count /= loop.shape[axis];
  return std::exchange(loop.shape[axis], 1);
}

// Matrices that lie one after another are one taller matrix.
void FoldInnermostAxis(BatchLoop& loop, Gemm& gemm) {
  if (loop.inner_stride(kA) != gemm.m * gemm.k) return;
  const int64_t b_stride = loop.inner_stride(kB);
  const int64_t y_stride = loop.inner_stride(kY);
  if (!gemm.transpose_a && b_stride == 0 && y_stride == gemm.m * gemm.n) {
    gemm.m *= TakeAxis(loop, loop.axes - 1);
  } else if (gemm.transpose_a && !gemm.transpose_b && y_stride == 0 &&
             b_stride == gemm.k * gemm.n) {
    gemm.k *= TakeAxis(loop, loop.axes - 1);
  }
}

// The products of a batch may run at once, so they must not share an output.
void BatchLongestKeptAxis(BatchLoop& loop, Gemm& gemm) {
  int longest = -1;
  for (int axis = 0; axis < loop.axes; ++axis) {
    if (loop.strides[kY][axis] != 0 && loop.shape[axis] > gemm.batch) {
      longest = axis;
      gemm.batch = loop.shape[axis];
    }
  }
  if (longest < 0) return;
  TakeAxis(loop, longest);
  gemm.a_stride = loop.strides[kA][longest];
  gemm.b_stride = loop.strides[kB][longest];
  gemm.y_stride = loop.strides[kY][longest];
}

// `operand` as [batch, first group, second group], given how many axes the first two have.
void FlattenGroups(Operand& operand, int64_t batch_axes, int64_t first_axes) {
  const std::span<const int64_t> axes = operand.shape;
  operand.shape = {ElementCount(axes.first(batch_axes)),
                   ElementCount(axes.subspan(batch_axes, first_axes)),
                   ElementCount(axes.subspan(batch_axes + first_axes))};
  operand.start = {0, 0, 0};
  operand.logical_shape = operand.shape;
}

}  // namespace

MatmulPlan PlanMatmul(const KernelSpec& spec) {
  const Shape& a = spec.inputs[0].shape;
  const Shape& b = spec.inputs[1].shape;
  const Shape& y = spec.outputs[0].shape;
  MatmulPlan plan;
  if (ElementCount(a) == 0 || ElementCount(b) == 0 || ElementCount(y) == 0) return plan;

  Gemm& gemm = plan.gemm;
  gemm.transpose_a = spec.op.As<ops::Matmul>().transpose_a;
  gemm.transpose_b = spec.op.As<ops::Matmul>().transpose_b;
  gemm.factor_dtype = spec.inputs[0].dtype;
  gemm.result_dtype = spec.outputs[0].dtype;
  gemm.m = y[y.size() - 2];
  gemm.n = y.back();
  gemm.k = a[a.size() - (gemm.transpose_a ? 2 : 1)];

  BatchLoop loop = LeadingAxes({a, b, y});
  FoldInnermostAxis(loop, gemm);
  BatchLongestKeptAxis(loop, gemm);

  // The loop first reaches y's matrices in rising order, so any other offset is a return.
  int64_t highest_written = -1;
  for (int64_t i = 0; i < loop.count; ++i) {
    const BatchLoop::Offsets at = loop.At(i);
    plan.calls.push_back({at.of[kA], at.of[kB], at.of[kY], at.of[kY] <= highest_written});
    highest_written = std::max(highest_written, at.of[kY]);
  }
  return plan;
}

KernelSpec ContractAsMatmul(const KernelSpec& spec) {
  const auto [batch, depth, transpose_a, transpose_b, mode] = spec.op.As<ops::Contract>();
  const int64_t rows = std::ssize(spec.inputs[0].shape) - batch - depth;
  const int64_t columns = std::ssize(spec.inputs[1].shape) - batch - depth;
  KernelSpec matmul = spec;
  matmul.op = ops::kMatmul({.transpose_a = transpose_a, .transpose_b = transpose_b, .mode = mode});
  FlattenGroups(matmul.inputs[0], batch, transpose_a ? depth : rows);
  FlattenGroups(matmul.inputs[1], batch, transpose_b ? columns : depth);
  FlattenGroups(matmul.outputs[0], batch, rows);
  return matmul;
}

void AddProductKinds(KernelTable& table, const KernelTable::Factory& matmul) {
  const auto checked = [=](const KernelSpec& spec) -> KernelOrError {
    const DType a = spec.inputs[0].dtype;
    const DType b = spec.inputs[1].dtype;
    const DType y = spec.outputs[0].dtype;
    if (a != b || SizeOf(y) < SizeOf(a)) {
      return Refusal("cannot multiply ", NameOf(a), " by ", NameOf(b), " into ", NameOf(y));
    }
    return spec.op.Is(ops::kMatmul) ? matmul(spec) : matmul(ContractAsMatmul(spec));
  };
  table.Add(ops::kMatmul, {{kF32OrBF16}, {kF32OrBF16}}, checked);
  table.Add(ops::kContract, {{kF32OrBF16}, {kF32OrBF16}}, checked);
}

}  // namespace troupe
