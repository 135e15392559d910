#include "runtime/kernels/strided_copy.h"

#include <array>
#include <numeric>
#include <utility>

#include "job/kinds/movement.h"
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

CopyPlan Transpose(const KernelSpec& spec) {
  const Shape strides = RowMajorStrides(spec.inputs[0].shape);
  View from;
  for (const int64_t axis : spec.op.As<ops::Transpose>().perm)
    from.strides.push_back(strides[axis]);
  return OneCopy(spec.outputs[0], from, Whole(spec.outputs));
}

CopyPlan Slice(const KernelSpec& spec) {
  const auto& slice = spec.op.As<ops::Slice>();
  const View from = Shifted(Whole(spec.inputs), slice.axis, slice.start);
  return OneCopy(spec.outputs[0], from, Whole(spec.outputs));
}

CopyPlan Pad(const KernelSpec& spec) {
  const auto& pad = spec.op.As<ops::Pad>();
  const View to = Shifted(Whole(spec.outputs), pad.axis, pad.before);
  CopyPlan plan = OneCopy(spec.inputs[0], Whole(spec.inputs), to);
  ZeroOutputs(spec, plan);
  return plan;
}

CopyPlan Concat(const KernelSpec& spec) {
  const int64_t axis = spec.op.As<ops::Axis>().axis;
  CopyPlan plan;
  View to = Whole(spec.outputs);
  for (int64_t i = 0; i < std::ssize(spec.inputs); ++i) {
    const Operand& part = spec.inputs[i];
    AddCopy(plan, part.dtype, part.shape, Whole(spec.inputs, i), to);
    to = Shifted(to, axis, part.shape[axis]);
  }
  return plan;
}

CopyPlan Expand(const KernelSpec& spec) {
  const Operand& y = spec.outputs[0];
  return OneCopy(y, {.strides = BroadcastStrides(spec.inputs[0].shape, y.shape.size())},
                 Whole(spec.outputs));
}

// The elements of `x` that `diagonal` takes, as a tensor of `axes` axes.
View DiagonalOf(const Operand& x, const Op& op, size_t axes) {
  const Shape& targets = op.As<ops::Diagonal>().axes;
  const Shape strides = RowMajorStrides(x.shape);
  View view = {.strides = Shape(axes, 0)};
  for (size_t axis = 0; axis < targets.size(); ++axis) view.strides[targets[axis]] += strides[axis];
  return view;
}

CopyPlan Diagonal(const KernelSpec& spec) {
  const Operand& y = spec.outputs[0];
  return OneCopy(y, DiagonalOf(spec.inputs[0], spec.op, y.shape.size()), Whole(spec.outputs));
}

CopyPlan DiagonalBackward(const KernelSpec& spec) {
  const Operand& dy = spec.inputs[0];
  CopyPlan plan =
      OneCopy(dy, Whole(spec.inputs), DiagonalOf(spec.outputs[0], spec.op, dy.shape.size()));
  ZeroOutputs(spec, plan);
  return plan;
}

CopyPlan TakeMicroBatch(const KernelSpec& spec) {
  const auto [axis, count, span] = spec.op.As<ops::MicroBatches>();
  const Operand& y = spec.outputs[0];
  return OneCopy(y, Sliding(Whole(spec.inputs), axis, y.shape[axis] / span), Whole(spec.outputs));
}

CopyPlan CollectMicroBatches(const KernelSpec& spec) {
  const int64_t axis = spec.op.As<ops::MicroBatches>().axis;
  const Operand& x = spec.inputs[0];
  return OneCopy(x, Whole(spec.inputs), Sliding(Whole(spec.outputs), axis, x.shape[axis]));
}

CopyPlan CopyBoxes(const KernelSpec& spec) {
  const auto& [boxes, zero] = spec.op.As<ops::CopyBoxes>();
  const auto from = [](View view, const Shape& start) {
    view.end.offset =
        std::inner_product(start.begin(), start.end(), view.strides.begin(), int64_t{0});
    return view;
  };
  CopyPlan plan;
  if (zero) ZeroOutputs(spec, plan);
  for (const ops::Box& box : boxes) {
    AddCopy(plan, spec.inputs[box.input].dtype, box.shape,
            from(Whole(spec.inputs, box.input), box.input_start),
            from(Whole(spec.outputs, box.output), box.output_start));
  }
  return plan;
}

struct Planner {
  OpKind kind;
  CopyPlan (*plan)(const KernelSpec&);
};
constexpr std::array kPlanners = {Planner{ops::kTranspose, Transpose},
                                  Planner{ops::kSlice, Slice},
                                  Planner{ops::kPad, Pad},
                                  Planner{ops::kConcat, Concat},
                                  Planner{ops::kExpand, Expand},
                                  Planner{ops::kDiagonal, Diagonal},
                                  Planner{ops::kDiagonalBackward, DiagonalBackward},
                                  Planner{ops::kTakeMicroBatch, TakeMicroBatch},
                                  Planner{ops::kCollectMicroBatches, CollectMicroBatches},
                                  Planner{ops::kCopyBoxes, CopyBoxes}};

}  // namespace

std::optional<CopyPlan> PlanCopies(const KernelSpec& spec) {
  for (const Planner& planner : kPlanners) {
    if (spec.op.Is(planner.kind)) return planner.plan(spec);
  }
  return std::nullopt;
}

void AddCopyKinds(KernelTable& table, const std::function<KernelOrError(CopyPlan)>& new_kernel) {
  for (const Planner& planner : kPlanners) {
    table.Add(planner.kind, {{kAnyDType}, {kAnyDType}},
              [=](const KernelSpec& spec) { return new_kernel(planner.plan(spec)); });
  }
}

}  // namespace troupe
