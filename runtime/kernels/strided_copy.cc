#include "runtime/kernels/strided_copy.h"

#include <numeric>
#include <utility>

#include "runtime/kernels/broadcast.h"

namespace troupe {
namespace {

// One end of a copy, with a stride for each axis of the box that is copied.
struct View {
  StridedCopy::End end;
  Shape strides;
};

View Whole(const std::vector<Operand>& operands, int64_t index = 0) {
  return {{.operand = static_cast<int>(index)}, RowMajorStrides(operands[index].shape)};
}

View Shifted(View view, int64_t axis, int64_t start) {
  view.end.offset += start * view.strides[axis];
  return view;
}

// Moves `rows` further along `axis` with each micro-batch.
View Sliding(View view, int64_t axis, int64_t rows) {
  view.end.micro_batch_stride = rows * view.strides[axis];
  return view;
}

void AddCopy(CopyPlan& plan, DType dtype, const Shape& shape, const View& from, const View& to) {
  if (ElementCount(shape) == 0) return;
  plan.copies.push_back(
      {from.end, to.end, SizeOf(dtype), Coalesce<2>(shape, {from.strides, to.strides})});
}

// Copies a box of the shape of `box`.
CopyPlan OneCopy(const Operand& box, const View& from, const View& to) {
  CopyPlan plan;
  AddCopy(plan, box.dtype, box.shape, from, to);
  return plan;
}

void ZeroOutputs(const KernelSpec& spec, CopyPlan& plan) {
  for (const Operand& output : spec.outputs) {
    plan.zeroed_bytes.push_back(ElementCount(output.shape) * SizeOf(output.dtype));
  }
}

int64_t Axis(const KernelSpec& spec) { return spec.attributes.Integer("axis"); }

CopyPlan Transpose(const KernelSpec& spec) {
  const Shape strides = RowMajorStrides(spec.inputs[0].shape);
  View from;
  for (const int64_t axis : spec.attributes.Integers("perm")) from.strides.push_back(strides[axis]);
  return OneCopy(spec.outputs[0], from, Whole(spec.outputs));
}

CopyPlan Slice(const KernelSpec& spec) {
  const View from = Shifted(Whole(spec.inputs), Axis(spec), spec.attributes.Integer("start"));
  return OneCopy(spec.outputs[0], from, Whole(spec.outputs));
}

CopyPlan Pad(const KernelSpec& spec) {
  const View to = Shifted(Whole(spec.outputs), Axis(spec), spec.attributes.Integer("start"));
  CopyPlan plan = OneCopy(spec.inputs[0], Whole(spec.inputs), to);
  ZeroOutputs(spec, plan);
  return plan;
}

CopyPlan Concat(const KernelSpec& spec) {
  CopyPlan plan;
  View to = Whole(spec.outputs);
  for (int64_t i = 0; i < std::ssize(spec.inputs); ++i) {
    const Operand& part = spec.inputs[i];
    AddCopy(plan, part.dtype, part.shape, Whole(spec.inputs, i), to);
    to = Shifted(to, Axis(spec), part.shape[Axis(spec)]);
  }
  return plan;
}

CopyPlan Expand(const KernelSpec& spec) {
  const Operand& y = spec.outputs[0];
  return OneCopy(y, {.strides = BroadcastStrides(spec.inputs[0].shape, y.shape.size())},
                 Whole(spec.outputs));
}

// The elements of `x` that `diagonal` takes, as a tensor of `axes` axes.
View DiagonalOf(const Operand& x, const Attributes& attributes, size_t axes) {
  const Shape targets = attributes.Integers("axes");
  const Shape strides = RowMajorStrides(x.shape);
  View view = {.strides = Shape(axes, 0)};
  for (size_t axis = 0; axis < targets.size(); ++axis) view.strides[targets[axis]] += strides[axis];
  return view;
}

CopyPlan Diagonal(const KernelSpec& spec) {
  const Operand& y = spec.outputs[0];
  return OneCopy(y, DiagonalOf(spec.inputs[0], spec.attributes, y.shape.size()),
                 Whole(spec.outputs));
}

CopyPlan DiagonalBackward(const KernelSpec& spec) {
  const Operand& dy = spec.inputs[0];
  CopyPlan plan = OneCopy(dy, Whole(spec.inputs),
                          DiagonalOf(spec.outputs[0], spec.attributes, dy.shape.size()));
  ZeroOutputs(spec, plan);
  return plan;
}

CopyPlan TakeMicroBatch(const KernelSpec& spec) {
  const Operand& y = spec.outputs[0];
  return OneCopy(y, Sliding(Whole(spec.inputs), Axis(spec), y.shape[Axis(spec)]),
                 Whole(spec.outputs));
}

CopyPlan CollectMicroBatches(const KernelSpec& spec) {
  const Operand& x = spec.inputs[0];
  return OneCopy(x, Whole(spec.inputs),
                 Sliding(Whole(spec.outputs), Axis(spec), x.shape[Axis(spec)]));
}

CopyPlan CopyBoxes(const KernelSpec& spec) {
  CopyPlan plan;
  if (spec.attributes.Flag("zero")) ZeroOutputs(spec, plan);
  const Shape boxes = spec.attributes.Integers("boxes");
  for (auto next = boxes.begin(); next != boxes.end();) {
    View from = Whole(spec.inputs, *next++);
    View to = Whole(spec.outputs, *next++);
    const int64_t axes = std::ssize(from.strides);
    for (View* view : {&from, &to}) {
      view->end.offset = std::inner_product(next, next + axes, view->strides.begin(), int64_t{0});
      next += axes;
    }
    AddCopy(plan, spec.inputs[from.end.operand].dtype, Shape(next, next + axes), from, to);
    next += axes;
  }
  return plan;
}

}  // namespace

void AddCopyKinds(KernelTable& table, const std::function<KernelOrError(CopyPlan)>& new_kernel) {
  const auto add = [&](const char* kind, CopyPlan (*lower)(const KernelSpec&)) {
    table.Add(kind, {{kAnyDType}, {kAnyDType}},
              [=](const KernelSpec& spec) { return new_kernel(lower(spec)); });
  };
  add("transpose", Transpose);
  add("slice", Slice);
  add("pad", Pad);
  add("concat", Concat);
  add("expand", Expand);
  add("diagonal", Diagonal);
  add("diagonal_backward", DiagonalBackward);
  add("take_micro_batch", TakeMicroBatch);
  add("collect_micro_batches", CollectMicroBatches);
  add("copy_boxes", CopyBoxes);
}

}  // namespace troupe
