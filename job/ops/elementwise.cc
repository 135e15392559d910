// Ops that compute each element of their output from the matching elements of their inputs.

#include <algorithm>
#include <cmath>
#include <utility>

#include "job/chain.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;
using Gradient = std::function<void(Backward&)>;
using LinearSets = std::vector<std::vector<int>>;

auto Sharding(LinearSets linear_in = {}) {
  return [linear_in = std::move(linear_in)](const Graph& graph, const Node& node) {
    return ForAnyDType({ElementwiseFactors(graph, node), linear_in}, graph, node);
  };
}

OpDefinition Function(std::string_view name, Gradient gradient) {
  return {.name = name,
          .build = [name](Builder& builder, Inputs inputs,
                          Attributes attributes) -> absl::StatusOr<ValueId> {
            TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
            return builder.Map(name, {inputs[0]}, std::move(attributes));
          },
          .sharding = Sharding(),
          .gradient = std::move(gradient)};
}

enum class Saved : uint8_t { kInput, kOutput };

// The gradient of a function that has a backward kernel of its own.
Gradient ByKernel(std::string_view kind, Saved saved) {
  return [=](Backward& back) {
    const ValueId kept = saved == Saved::kInput ? back.input(0) : back.output();
    back.Give(0, back.Map(kind, {back.output_gradient(), kept}, back.attributes()));
  };
}

// The gradient of an op that is its own transpose.
void ApplyAgain(Backward& back) {
  back.Give(0, back.Map(back.forward().op->name, {back.output_gradient()}, back.attributes()));
}

using Term = std::function<ValueId(Backward&)>;

// `terms` give each input's gradient before its broadcasting is undone.
OpDefinition Binary(std::string_view name, LinearSets linear_in, std::vector<Term> terms) {
  OpDefinition op{.name = name,
                  .least_inputs = 2,
                  .most_inputs = 2,
                  .sharding = Sharding(std::move(linear_in))};
  op.build = [name](Builder& builder, Inputs inputs, const Attributes&) -> absl::StatusOr<ValueId> {
    TROUPE_RETURN_IF_ERROR(RequireMatching(builder, inputs[0], inputs[1]));
    TROUPE_RETURN_IF_ERROR(name == "div" || name == "pow" ? RequireFloat(builder, inputs)
                                                          : RequireNumber(builder, inputs[0]));
    return builder.Binary(name, inputs[0], inputs[1]);
  };
  op.gradient = [terms = std::move(terms)](Backward& back) {
    for (int input = 0; input < terms.size(); ++input) {
      if (!back.Wants(input)) continue;
      back.Give(input, back.SumTo(terms[input](back), back.shape(back.input(input))));
    }
  };
  return op;
}

ValueId Unchanged(Backward& back) { return back.output_gradient(); }
ValueId Negated(Backward& back) { return back.Map("neg", {back.output_gradient()}); }
Term With(std::string_view kind, int input) {
  return
      [=](Backward& back) { return back.Binary(kind, back.output_gradient(), back.input(input)); };
}
ValueId DivisorTerm(Backward& back) {
  return back.Map("neg", {back.Binary("mul", With("div", 1)(back), back.output())});
}

// `x`, with 1 in place of 0.
ValueId OneForZero(Builder& builder, ValueId x) {
  const ValueId is_zero = builder.Binary("equal", x, builder.Constant({}, 0));
  return builder.Where(is_zero, builder.Constant({}, 1), x);
}

// At a base of 0, both of pow's terms would otherwise be 0 times infinity where the slope is 0.
ValueId BaseTerm(Backward& back) {
  const ValueId exponent = OneForZero(back, back.input(1));
  const ValueId lowered = back.Binary("sub", exponent, back.Constant({}, 1));
  const ValueId power = back.Binary("pow", back.input(0), lowered);
  return back.Binary("mul", With("mul", 1)(back), power);
}
ValueId ExponentTerm(Backward& back) {
  const ValueId logarithm = back.Map("log", {OneForZero(back, back.input(0))});
  return back.Binary("mul", back.output_gradient(), back.Binary("mul", back.output(), logarithm));
}

// The gradient of a function whose derivative `slope` computes.
Gradient BySlope(Term slope) {
  return [slope = std::move(slope)](Backward& back) {
    back.Give(0, back.Binary("mul", back.output_gradient(), slope(back)));
  };
}

ValueId RsqrtSlope(Backward& back) {
  const ValueId square = back.Binary("mul", back.output(), back.output());
  return back.Scale(back.Binary("mul", square, back.output()), -0.5);
}

absl::StatusOr<ValueId> BuildConstant(Builder& builder, Inputs /*inputs*/,
                                      const Attributes& attributes) {
  const auto dtype = static_cast<DType>(attributes.Integer("dtype"));
  const double value = attributes.Real("value");
  TROUPE_RETURN_IF_ERROR(CheckConstant(dtype, value));
  return builder.Constant({dtype, attributes.Integers("shape")}, value);
}

absl::StatusOr<ValueId> BuildArange(Builder& builder, Inputs /*inputs*/,
                                    const Attributes& attributes) {
  const auto dtype = static_cast<DType>(attributes.Integer("dtype"));
  const double start = attributes.Real("start");
  const double stop = attributes.Real("stop");
  const double step = attributes.Real("step", 1);
  if (dtype == DType::kBool) return Refusal("dtype must be F32, I32 or I64, not BOOL");
  const double steps = (stop - start) / step;
  if (!std::isfinite(step) || !(steps >= 0 && steps < 0x1p62)) {
    return Refusal("cannot count from ", start, " to ", stop, " in steps of ", step);
  }
  const double count = std::ceil(steps);
  for (const double value : {start, step, count == 0 ? start : start + (count - 1) * step}) {
    TROUPE_RETURN_IF_ERROR(CheckConstant(dtype, value));
  }
  return builder.Emit("arange", {}, {{dtype, {static_cast<int64_t>(count)}}},
                      {{"start", start}, {"step", step}});
}

OpDefinition View(std::string_view name, Gradient gradient) {
  return {.name = name,
          .build = [name](Builder& builder, Inputs inputs,
                          const Attributes&) { return builder.Map(name, {inputs[0]}); },
          .sharding = Sharding({{0}}),
          .gradient = std::move(gradient),
          .storage = OpDefinition::Storage::kView,
          .widths = "s>s"};
}

absl::StatusOr<ValueId> BuildDropout(Builder& builder, Inputs inputs, Attributes attributes) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  const double rate = attributes.Real("rate");
  if (!(rate >= 0 && rate <= 1)) return Refusal("rate must be from 0 to 1, not ", rate);
  if (!builder.context().training || rate == 0) return builder.Map("identity", {inputs[0]});
  if (rate == 1) return builder.Scale(inputs[0], 0);
  return builder.Map("dropout", {inputs[0]}, attributes.Set("key", builder.RandomKey()));
}

}  // namespace

std::vector<OpDefinition> ElementwiseOps() {
  std::vector<OpDefinition> ops = {
      {.name = "constant",
       .least_inputs = 0,
       .most_inputs = 0,
       .build = BuildConstant,
       .sharding = Sharding()},
      {.name = "arange",
       .least_inputs = 0,
       .most_inputs = 0,
       .build = BuildArange,
       .sharding = Sharding()},
      View("identity", [](Backward& back) { back.Give(0, back.output_gradient()); }),
      View("stop_gradient", nullptr),
      {.name = "cast",
       .build =
           [](Builder& builder, Inputs inputs, const Attributes& attributes) {
             return builder.Cast(inputs[0], static_cast<DType>(attributes.Integer("to")));
           },
       .sharding = Sharding()},
      {.name = "neg",
       .build = [](Builder& builder, Inputs inputs, const Attributes&) -> absl::StatusOr<ValueId> {
         TROUPE_RETURN_IF_ERROR(RequireNumber(builder, inputs[0]));
         return builder.Map("neg", {inputs[0]});
       },
       .sharding = Sharding({{0}}),
       .gradient = ApplyAgain},
      {.name = "scale", .sharding = Sharding({{0}}), .gradient = ApplyAgain},
      // The backward pass draws the mask again, so none is stored.
      {.name = "dropout",
       .build = BuildDropout,
       .sharding = Sharding({{0}}),
       .gradient = ApplyAgain},

      Binary("add", {{0, 1}}, {Unchanged, Unchanged}),
      Binary("sub", {{0, 1}}, {Unchanged, Negated}),
      Binary("mul", {{0}, {1}}, {With("mul", 1), With("mul", 0)}),
      Binary("div", {{0}}, {With("div", 1), DivisorTerm}),
      Binary("pow", {}, {BaseTerm, ExponentTerm}),

      Function("relu", ByKernel("relu_backward", Saved::kOutput)),
      Function("tanh", ByKernel("tanh_backward", Saved::kOutput)),
      Function("sigmoid", ByKernel("sigmoid_backward", Saved::kOutput)),
      Function("gelu", ByKernel("gelu_backward", Saved::kInput)),
      Function("silu", ByKernel("silu_backward", Saved::kInput)),
      Function("exp", BySlope([](Backward& back) { return back.output(); })),
      Function("rsqrt", BySlope(RsqrtSlope)),
      Function("sin", BySlope([](Backward& back) { return back.Map("cos", {back.input(0)}); })),
      Function("cos", BySlope([](Backward& back) {
                 return back.Map("neg", {back.Map("sin", {back.input(0)})});
               })),
      Function("log", [](Backward& back) { back.Give(0, With("div", 0)(back)); }),
      Function("sqrt",
               [](Backward& back) {
                 const ValueId twice = back.Scale(back.output(), 2);
                 back.Give(0, back.Binary("div", back.output_gradient(), twice));
               }),
  };
  for (const std::string_view name :
       {"relu_backward", "tanh_backward", "sigmoid_backward", "gelu_backward", "silu_backward"}) {
    ops.push_back({.name = name, .sharding = Sharding({{0}})});
  }
  for (const std::string_view name : ChainableKinds()) {
    // Results that span many orders of magnitude mostly go on into sums and losses.
    const bool stays_wide = name == "exp" || name == "log" || name == "rsqrt";
    std::ranges::find(ops, name, &OpDefinition::name)->widths = stays_wide ? "e>w" : "e>e";
  }
  ops.push_back({.name = "chain", .fused = true});
  return ops;
}

}  // namespace troupe
