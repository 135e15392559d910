// The elementwise ops that have attributes or are views. The others follow from the table of scalar
// functions; see scalar_functions.cc.

#include "job/kinds/elementwise.h"

#include <cmath>
#include <utility>

#include "job/kinds/movement.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;
using GradientRule = std::function<void(Backward&)>;
using PlainKind = ops::Kind<ops::Plain>;
using LinearSets = std::vector<std::vector<int>>;

auto LinearSharding(LinearSets linear_in = {}) {
  return [linear_in = std::move(linear_in)](const Graph& graph, const Node& node) {
    return ForAnyDType({ElementwiseFactors(graph, node), linear_in}, graph, node);
  };
}

OperandPrecisions AnyPrecision() { return {{Precision::kEither}, {Precision::kEither}}; }

// The gradient of an op that is its own transpose.
void ApplyAgain(Backward& back) {
  back.Give(0, back.Emit(back.forward().op, {back.output_gradient()}));
}

absl::StatusOr<ValueId> BuildConstant(Builder& builder, Inputs /*inputs*/, const proto::Op& op) {
  const proto::Constant& written = op.constant();
  const auto dtype = static_cast<DType>(written.dtype());
  const double value = written.value();
  TROUPE_RETURN_IF_ERROR(CheckConstant(dtype, value));
  return builder.Constant({dtype, ShapeFrom(written.shape())}, value);
}

absl::StatusOr<ValueId> BuildArange(Builder& builder, Inputs /*inputs*/, const proto::Op& op) {
  const proto::Arange& written = op.arange();
  const auto dtype = static_cast<DType>(written.dtype());
  const double start = written.start();
  const double stop = written.stop();
  const double step = written.has_step() ? written.step() : 1;
  if (dtype == DType::kBool) return Refusal("dtype must be F32, I32 or I64, not BOOL");
  const double steps = (stop - start) / step;
  if (!std::isfinite(step) || !(steps >= 0 && steps < 0x1p62)) {
    return Refusal("cannot count from ", start, " to ", stop, " in steps of ", step);
  }
  const double count = std::ceil(steps);
  for (const double value : {start, step, count == 0 ? start : start + (count - 1) * step}) {
    TROUPE_RETURN_IF_ERROR(CheckConstant(dtype, value));
  }
  return builder.Emit(ops::kArange({dtype, static_cast<int64_t>(count), start, step}));
}

Inferred InferArange(const Op& op, const InputTypes& /*inputs*/) {
  const auto& arange = op.As<ops::Arange>();
  return One({arange.dtype, {arange.count}});
}

void DefineView(OpTable& table, proto::Op::KindCase field, PlainKind kind, GradientRule gradient) {
  table.Define(field, {.build = [=](Builder& builder, Inputs inputs,
                                    const proto::Op&) { return builder.Emit(kind, {inputs[0]}); },
                       .is_view = true});
  table.Define(kind, {.infer = InferSame,
                      .sharding = LinearSharding({{0}}),
                      .gradient = std::move(gradient),
                      .storage = OpDefinition::Storage::kView,
                      .precisions = {{Precision::kSame}, {Precision::kSame}}});
}

absl::StatusOr<ValueId> BuildFloorDivide(Builder& builder, Inputs inputs, const proto::Op& /*op*/) {
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, inputs[0]));
  TROUPE_RETURN_IF_ERROR(RequireMatching(builder, inputs[0], inputs[1]));
  TROUPE_ASSIGN_OR_RETURN(const Shape shape,
                          Broadcast(builder.shape(inputs[0]), builder.shape(inputs[1])));
  TROUPE_RETURN_IF_ERROR(CheckShape(shape));
  // It works on ids and positions, which are too few to be worth a kernel that broadcasts.
  ValueIds whole;
  for (const ValueId x : inputs)
    whole.push_back(builder.shape(x) == shape ? x : builder.Emit(ops::kExpand({shape}), {x}));
  return builder.Emit(ops::kFloorDivide, std::move(whole));
}

absl::StatusOr<ValueId> BuildGelu(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  return builder.Emit(op.gelu().tanh() ? ops::kTanhGelu : ops::kGelu, {inputs[0]});
}

absl::StatusOr<ValueId> BuildDropout(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  const double rate = op.dropout().rate();
  if (!(rate >= 0 && rate <= 1)) return Refusal("rate must be from 0 to 1, not ", rate);
  if (!builder.context().training || rate == 0) return builder.Emit(ops::kIdentity, {inputs[0]});
  if (rate == 1) return builder.Scale(inputs[0], 0);
  return builder.Emit(ops::kDropout({rate, builder.Random()}), {inputs[0]});
}

}  // namespace

void DefineElementwiseOps(OpTable& table) {
  table.Define(proto::Op::kConstant, {0, 0, BuildConstant});
  table.Define(
      ops::kConstant,
      {.inputs = 0,
       .infer = [](const Op& op, const InputTypes&) { return One(op.As<ops::Constant>().type); },
       .resize =
           [](Op& op, const OperandShapes& operands) {
             op.Edit<ops::Constant>().type.shape = *operands.shapes[0];
           },
       .sharding = LinearSharding()});
  table.Define(proto::Op::kArange, {0, 0, BuildArange});
  table.Define(ops::kArange, {.inputs = 0, .infer = InferArange, .sharding = LinearSharding()});
  table.Define(proto::Op::kCast,
               {.build = [](Builder& builder, Inputs inputs, const proto::Op& op) {
                 return builder.Cast(inputs[0], static_cast<DType>(op.cast().to()));
               }});
  table.Define(ops::kCast, {.infer =
                                [](const Op& op, const InputTypes& inputs) {
                                  return One({op.As<ops::Cast>().to, inputs.shape(0)});
                                },
                            .sharding = LinearSharding()});
  DefineView(table, proto::Op::kIdentity, ops::kIdentity,
             [](Backward& back) { back.Give(0, back.output_gradient()); });
  DefineView(table, proto::Op::kStopGradient, ops::kStopGradient, nullptr);

  table.Define(proto::Op::kFloorDivide, {2, 2, BuildFloorDivide});
  table.Define(ops::kFloorDivide,
               {.inputs = 2,
                .infer = InferSame,
                .sharding = LinearSharding(),
                .accepts = [](const Graph&, const Node&) { return "divisors other than 0"; }});
  table.Define(proto::Op::kGelu, {.build = BuildGelu});
  table.Define(ops::kScale, {.infer = InferFloatBroadcast,
                             .sharding = LinearSharding({{0}}),
                             .gradient = ApplyAgain,
                             .precisions = AnyPrecision()});
  // The backward pass draws the mask again, so none is stored.
  table.Define(proto::Op::kDropout, {.build = BuildDropout});
  table.Define(ops::kDropout, {.infer = InferFloatBroadcast,
                               .sharding = LinearSharding({{0}}),
                               .gradient = ApplyAgain,
                               .precisions = AnyPrecision(),
                               .random = Field<&ops::Dropout::random>,
                               .reads_step = Always});
}

}  // namespace troupe
