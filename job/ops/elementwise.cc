// Ops that compute each element of their output from the matching elements of their inputs.

#include <utility>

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
    // A BOOL tensor is never a partial sum.
    const bool sums = graph.type(node.outputs[0]).dtype != DType::kBool;
    return ShardingRule{ElementwiseFactors(graph, node), sums ? linear_in : LinearSets()};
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
    if (builder.type(inputs[0]).dtype != builder.type(inputs[1]).dtype) {
      return Refusal(Describe(builder, inputs[0]), " and ", Describe(builder, inputs[1]),
                     " must have one dtype; cast one of them");
    }
    TROUPE_RETURN_IF_ERROR(name == "div" ? RequireFloat(builder, inputs)
                                         : RequireNumber(builder, inputs[0]));
    TROUPE_RETURN_IF_ERROR(Broadcast(builder.shape(inputs[0]), builder.shape(inputs[1])).status());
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

absl::StatusOr<ValueId> BuildConstant(Builder& builder, Inputs /*inputs*/,
                                      const Attributes& attributes) {
  const auto dtype = static_cast<DType>(attributes.Integer("dtype"));
  const double value = attributes.Real("value");
  TROUPE_RETURN_IF_ERROR(CheckConstant(dtype, value));
  return builder.Constant({dtype, attributes.Integers("shape")}, value);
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
      {.name = "identity",
       .build = [](Builder& builder, Inputs inputs,
                   const Attributes&) { return builder.Map("identity", {inputs[0]}); },
       .sharding = Sharding({{0}}),
       .gradient = [](Backward& back) { back.Give(0, back.output_gradient()); },
       .storage = OpDefinition::Storage::kView},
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
      Binary("less", {}, {}),
      {.name = "equal", .sharding = Sharding()},

      Function("relu", ByKernel("relu_backward", Saved::kOutput)),
      Function("tanh", ByKernel("tanh_backward", Saved::kOutput)),
      Function("sigmoid", ByKernel("sigmoid_backward", Saved::kOutput)),
      Function("gelu", ByKernel("gelu_backward", Saved::kInput)),
      Function("silu", ByKernel("silu_backward", Saved::kInput)),
      Function("exp",
               [](Backward& back) {
                 back.Give(0, back.Binary("mul", back.output_gradient(), back.output()));
               }),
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
  return ops;
}

}  // namespace troupe
