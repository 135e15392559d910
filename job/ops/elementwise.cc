// Ops that compute each element of their output from the matching elements of their inputs.

#include "job/kinds/elementwise.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "job/kinds/chain.h"
#include "job/kinds/movement.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;
using Gradient = std::function<void(Backward&)>;
using PlainKind = ops::Kind<ops::Plain>;
using LinearSets = std::vector<std::vector<int>>;

auto Sharding(LinearSets linear_in = {}) {
  return [linear_in = std::move(linear_in)](const Graph& graph, const Node& node) {
    return ForAnyDType({ElementwiseFactors(graph, node), linear_in}, graph, node);
  };
}

OperandPrecisions AnyPrecision() { return {{Precision::kEither}, {Precision::kEither}}; }

absl::StatusOr<ValueId> BuildFunction(PlainKind kind, Builder& builder, Inputs inputs,
                                      const proto::Op& /*op*/) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  return builder.Emit(kind, {inputs[0]});
}

OpDefinition Function(Gradient gradient, OperandPrecisions precisions) {
  return {.infer = InferFloatBroadcast,
          .sharding = Sharding(),
          .gradient = std::move(gradient),
          .precisions = std::move(precisions)};
}

enum class Saved : uint8_t { kInput, kOutput };

// The gradient of a function that has a backward kernel of its own.
Gradient ByKernel(PlainKind kind, Saved saved) {
  return [=](Backward& back) {
    const ValueId kept = saved == Saved::kInput ? back.input(0) : back.output();
    back.Give(0, back.Emit(kind, {back.output_gradient(), kept}));
  };
}

// The gradient of an op that is its own transpose.
void ApplyAgain(Backward& back) {
  back.Give(0, back.Emit(back.forward().op, {back.output_gradient()}));
}

using Term = std::function<ValueId(Backward&)>;

// `terms` give each input's gradient before its broadcasting is undone.
void DefineBinary(OpTable& table, proto::Op::KindCase field, PlainKind kind, LinearSets linear_in,
                  std::vector<Term> terms) {
  const bool floats_only = kind == ops::kDiv || kind == ops::kPow;
  const auto build = [=](Builder& builder, Inputs inputs,
                         const proto::Op&) -> absl::StatusOr<ValueId> {
    TROUPE_RETURN_IF_ERROR(RequireMatching(builder, inputs[0], inputs[1]));
    TROUPE_RETURN_IF_ERROR(floats_only ? RequireFloat(builder, inputs)
                                       : RequireNumber(builder, inputs[0]));
    return builder.Emit(kind, {inputs[0], inputs[1]});
  };
  OpDefinition op = {.inputs = 2,
                     .infer = floats_only ? InferFloatBroadcast : InferBroadcast,
                     .sharding = Sharding(std::move(linear_in))};
  if (kind != ops::kPow) op.precisions = AnyPrecision();
  op.gradient = [terms = std::move(terms)](Backward& back) {
    for (int input = 0; input < terms.size(); ++input) {
      if (!back.Wants(input)) continue;
      back.Give(input, back.SumTo(terms[input](back), back.shape(back.input(input))));
    }
  };
  table.Define(field, {2, 2, build});
  table.Define(kind, std::move(op));
}

ValueId Unchanged(Backward& back) { return back.output_gradient(); }
ValueId Negated(Backward& back) { return back.Emit(ops::kNeg, {back.output_gradient()}); }
Term With(PlainKind kind, int input) {
  return
      [=](Backward& back) { return back.Emit(kind, {back.output_gradient(), back.input(input)}); };
}
ValueId DivisorTerm(Backward& back) {
  return back.Emit(ops::kNeg, {back.Emit(ops::kMul, {With(ops::kDiv, 1)(back), back.output()})});
}

// `x`, with 1 in place of 0.
ValueId OneForZero(Builder& builder, ValueId x) {
  const ValueId is_zero = builder.Emit(ops::kEqual, {x, builder.Constant({}, 0)});
  return builder.Emit(ops::kWhere, {is_zero, builder.Constant({}, 1), x});
}

// At a base of 0, both of pow's terms would otherwise be 0 times infinity where the slope is 0.
ValueId BaseTerm(Backward& back) {
  const ValueId exponent = OneForZero(back, back.input(1));
  const ValueId lowered = back.Emit(ops::kSub, {exponent, back.Constant({}, 1)});
  const ValueId power = back.Emit(ops::kPow, {back.input(0), lowered});
  return back.Emit(ops::kMul, {With(ops::kMul, 1)(back), power});
}
ValueId ExponentTerm(Backward& back) {
  const ValueId logarithm = back.Emit(ops::kLog, {OneForZero(back, back.input(0))});
  return back.Emit(ops::kMul,
                   {back.output_gradient(), back.Emit(ops::kMul, {back.output(), logarithm})});
}

// The gradient of a function whose derivative `slope` computes.
Gradient BySlope(Term slope) {
  return [slope = std::move(slope)](Backward& back) {
    back.Give(0, back.Emit(ops::kMul, {back.output_gradient(), slope(back)}));
  };
}

ValueId RsqrtSlope(Backward& back) {
  const ValueId square = back.Emit(ops::kMul, {back.output(), back.output()});
  return back.Scale(back.Emit(ops::kMul, {square, back.output()}), -0.5);
}

ValueId CosSlope(Backward& back) {
  return back.Emit(ops::kNeg, {back.Emit(ops::kSin, {back.input(0)})});
}

void SqrtGradient(Backward& back) {
  const ValueId twice = back.Scale(back.output(), 2);
  back.Give(0, back.Emit(ops::kDiv, {back.output_gradient(), twice}));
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

void DefineView(OpTable& table, proto::Op::KindCase field, PlainKind kind, Gradient gradient) {
  table.Define(field, {.build = [=](Builder& builder, Inputs inputs,
                                    const proto::Op&) { return builder.Emit(kind, {inputs[0]}); },
                       .is_view = true});
  table.Define(kind, {.infer = InferSame,
                      .sharding = Sharding({{0}}),
                      .gradient = std::move(gradient),
                      .storage = OpDefinition::Storage::kView,
                      .precisions = {{Precision::kSame}, {Precision::kSame}}});
}

absl::StatusOr<ValueId> BuildNeg(Builder& builder, Inputs inputs, const proto::Op& /*op*/) {
  TROUPE_RETURN_IF_ERROR(RequireNumber(builder, inputs[0]));
  return builder.Emit(ops::kNeg, {inputs[0]});
}

absl::StatusOr<ValueId> BuildDropout(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  const double rate = op.dropout().rate();
  if (!(rate >= 0 && rate <= 1)) return Refusal("rate must be from 0 to 1, not ", rate);
  if (!builder.context().training || rate == 0) return builder.Emit(ops::kIdentity, {inputs[0]});
  if (rate == 1) return builder.Scale(inputs[0], 0);
  return builder.Emit(ops::kDropout({rate, builder.Random()}), {inputs[0]});
}

Inferred InferChain(const Op& op, const InputTypes& inputs) {
  const auto& chain = op.As<ops::Chain>();
  Inferred types = InferFloatBroadcast(op, inputs);
  if (!types || chain.steps.size() > kMostChainSteps) return std::nullopt;
  size_t outputs = 0;
  for (const ChainStep& step : chain.steps) {
    if (step.input >= static_cast<int>(inputs.size()) ||
        (step.function == ScalarFunction::kDropout && !chain.dropout))
      return std::nullopt;
    if (step.output != ChainStep::kNone) ++outputs;
  }
  types->resize(outputs, TensorType(types->front()));
  return types;
}

}  // namespace

void DefineElementwiseOps(OpTable& table) {
  using enum Precision;
  table.Define(proto::Op::kConstant, {0, 0, BuildConstant});
  table.Define(
      ops::kConstant,
      {.inputs = 0,
       .infer = [](const Op& op, const InputTypes&) { return One(op.As<ops::Constant>().type); },
       .resize =
           [](Op& op, const OperandShapes& operands) {
             op.Edit<ops::Constant>().type.shape = *operands.shapes[0];
           },
       .sharding = Sharding()});
  table.Define(proto::Op::kArange, {0, 0, BuildArange});
  table.Define(ops::kArange, {.inputs = 0, .infer = InferArange, .sharding = Sharding()});
  table.Define(proto::Op::kCast,
               {.build = [](Builder& builder, Inputs inputs, const proto::Op& op) {
                 return builder.Cast(inputs[0], static_cast<DType>(op.cast().to()));
               }});
  table.Define(ops::kCast, {.infer =
                                [](const Op& op, const InputTypes& inputs) {
                                  return One({op.As<ops::Cast>().to, inputs.shape(0)});
                                },
                            .sharding = Sharding()});
  DefineView(table, proto::Op::kIdentity, ops::kIdentity,
             [](Backward& back) { back.Give(0, back.output_gradient()); });
  DefineView(table, proto::Op::kStopGradient, ops::kStopGradient, nullptr);

  table.Define(proto::Op::kNeg, {.build = BuildNeg});
  table.Define(ops::kNeg, {.infer = InferBroadcast,
                           .sharding = Sharding({{0}}),
                           .gradient = ApplyAgain,
                           .precisions = AnyPrecision()});
  table.Define(ops::kScale, {.infer = InferFloatBroadcast,
                             .sharding = Sharding({{0}}),
                             .gradient = ApplyAgain,
                             .precisions = AnyPrecision()});
  // The backward pass draws the mask again, so none is stored.
  table.Define(proto::Op::kDropout, {.build = BuildDropout});
  table.Define(ops::kDropout, {.infer = InferFloatBroadcast,
                               .sharding = Sharding({{0}}),
                               .gradient = ApplyAgain,
                               .precisions = AnyPrecision(),
                               .random = Field<&ops::Dropout::random>,
                               .reads_step = Always});

  DefineBinary(table, proto::Op::kAdd, ops::kAdd, {{0, 1}}, {Unchanged, Unchanged});
  DefineBinary(table, proto::Op::kSub, ops::kSub, {{0, 1}}, {Unchanged, Negated});
  DefineBinary(table, proto::Op::kMul, ops::kMul, {{0}, {1}},
               {With(ops::kMul, 1), With(ops::kMul, 0)});
  DefineBinary(table, proto::Op::kDiv, ops::kDiv, {{0}}, {With(ops::kDiv, 1), DivisorTerm});
  DefineBinary(table, proto::Op::kPow, ops::kPow, {}, {BaseTerm, ExponentTerm});

  const auto function = [&](proto::Op::KindCase field, PlainKind kind, Gradient gradient,
                            OperandPrecisions precisions) {
    table.Define(field, {.build = std::bind_front(BuildFunction, kind)});
    table.Define(kind, Function(std::move(gradient), std::move(precisions)));
  };
  // Results that span many orders of magnitude mostly go on into sums and losses.
  const OperandPrecisions gives_f32 = {{kEither}, {kF32}};
  function(proto::Op::kRelu, ops::kRelu, ByKernel(ops::kReluBackward, Saved::kOutput),
           AnyPrecision());
  function(proto::Op::kTanh, ops::kTanh, ByKernel(ops::kTanhBackward, Saved::kOutput),
           AnyPrecision());
  function(proto::Op::kSigmoid, ops::kSigmoid, ByKernel(ops::kSigmoidBackward, Saved::kOutput),
           AnyPrecision());
  function(proto::Op::kSilu, ops::kSilu, ByKernel(ops::kSiluBackward, Saved::kInput),
           AnyPrecision());
  function(proto::Op::kExp, ops::kExp, BySlope([](Backward& back) { return back.output(); }),
           gives_f32);
  function(proto::Op::kRsqrt, ops::kRsqrt, BySlope(RsqrtSlope), gives_f32);
  function(
      proto::Op::kLog, ops::kLog, [](Backward& back) { back.Give(0, With(ops::kDiv, 0)(back)); },
      gives_f32);
  function(proto::Op::kSqrt, ops::kSqrt, SqrtGradient, AnyPrecision());
  function(proto::Op::kSin, ops::kSin,
           BySlope([](Backward& back) { return back.Emit(ops::kCos, {back.input(0)}); }), {});
  function(proto::Op::kCos, ops::kCos, BySlope(CosSlope), {});
  table.Define(
      proto::Op::kGelu, {.build = [](Builder& builder, Inputs inputs, const proto::Op& op) {
        return BuildFunction(op.gelu().tanh() ? ops::kTanhGelu : ops::kGelu, builder, inputs, op);
      }});
  table.Define(ops::kGelu, Function(ByKernel(ops::kGeluBackward, Saved::kInput), AnyPrecision()));
  table.Define(ops::kTanhGelu,
               Function(ByKernel(ops::kTanhGeluBackward, Saved::kInput), AnyPrecision()));
  for (const PlainKind kind : {ops::kReluBackward, ops::kTanhBackward, ops::kSigmoidBackward,
                               ops::kSiluBackward, ops::kGeluBackward, ops::kTanhGeluBackward}) {
    table.Define(kind, {.inputs = 2,
                        .infer = InferFloatBroadcast,
                        .sharding = Sharding({{0}}),
                        .precisions = AnyPrecision()});
  }

  table.Define(ops::kChain,
               {.variadic = true,
                .infer = InferChain,
                .precisions = AnyPrecision(),
                .reads_step = [](const Op& op) { return op.As<ops::Chain>().dropout.has_value(); },
                .is_fused = Always});
}

}  // namespace troupe
