// The ops that follow from the table of scalar functions, and the chains that fusion makes of them.

#include "job/kinds/scalar_functions.h"

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "job/kinds/chain.h"
#include "job/kinds/terms.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using enum ScalarFunction::DTypes;
using enum ScalarFunction::Linear;

// The position of the first argument that is not a condition.
int FirstValue(const ScalarFunction& function) { return function.selects() ? 1 : 0; }

absl::StatusOr<ValueId> BuildScalarFunction(const ScalarFunction* function, Builder& builder,
                                            std::span<const ValueId> inputs,
                                            const proto::Op& /*op*/) {
  if (function->selects()) TROUPE_RETURN_IF_ERROR(RequireBool(builder, inputs[0]));
  const std::span<const ValueId> values = inputs.subspan(FirstValue(*function));
  for (size_t a = 0; a < values.size(); ++a) {
    for (const ValueId b : values.subspan(a + 1)) {
      TROUPE_RETURN_IF_ERROR(RequireMatching(builder, values[a], b));
    }
  }
  for (const ValueId value : values) {
    TROUPE_RETURN_IF_ERROR(Broadcast(builder.shape(inputs[0]), builder.shape(value)).status());
  }
  if (function->dtypes == kFloats) TROUPE_RETURN_IF_ERROR(RequireFloat(builder, values));
  if (function->dtypes == kNumbers || function->dtypes == kOrder) {
    TROUPE_RETURN_IF_ERROR(RequireNumber(builder, values[0]));
  }
  return builder.Emit(function->handle(), {inputs.begin(), inputs.end()});
}

// The dtype of the result, from those of the arguments. Unset if it cannot take them.
std::optional<DType> ResultDType(const ScalarFunction& function, std::span<const DType> arguments) {
  if (function.selects() && arguments[0] != DType::kBool) return std::nullopt;
  const DType dtype = arguments.back();
  for (const DType other : arguments.subspan(FirstValue(function))) {
    if (!SameDType(other, dtype)) return std::nullopt;
  }
  if (function.dtypes == kFloats && !IsFloat(dtype)) return std::nullopt;
  if ((function.dtypes == kNumbers || function.dtypes == kOrder) && dtype == DType::kBool) {
    return std::nullopt;
  }
  return function.compares() ? DType::kBool : arguments[FirstValue(function)];
}

Inferred InferScalarFunction(const ScalarFunction* function, const Op& /*op*/,
                             const InputTypes& inputs) {
  std::array<DType, kMostScalarArguments> dtypes = {};
  for (int input = 0; input < function->arity; ++input) dtypes[input] = inputs[input].dtype;
  const std::optional<DType> dtype = ResultDType(*function, {dtypes.data(), inputs.size()});
  std::optional<Shape> shape = BroadcastShapes(inputs);
  return dtype && shape ? One({*dtype, *std::move(shape)}) : std::nullopt;
}

ShardingRule ScalarFunctionSharding(const ScalarFunction* function, const Graph& graph,
                                    const Node& node) {
  std::vector<std::vector<int>> linear_in;
  if (function->linear == kInFirst) linear_in = {{0}};
  if (function->linear == kInAllTogether) linear_in.emplace_back();
  for (int input = FirstValue(*function); input < function->arity; ++input) {
    if (function->linear == kInEach) linear_in.push_back({input});
    if (function->linear == kInAllTogether) linear_in[0].push_back(input);
  }
  return ForAnyDType({ElementwiseFactors(graph, node), std::move(linear_in)}, graph, node);
}

class BackwardTerms final : public TermEmitter {
 public:
  explicit BackwardTerms(Backward& back) : back_(back) {}

  Term Emit(Op op, std::initializer_list<Term> arguments) override {
    ValueIds inputs;
    for (const Term& argument : arguments) inputs.push_back(argument.value);
    return {this, back_.Emit(std::move(op), std::move(inputs))};
  }

 private:
  Backward& back_;
};

void ScalarFunctionGradient(const ScalarFunction* function, Backward& back) {
  BackwardTerms emitter(back);
  Terms terms = {.dy = {&emitter, back.output_gradient()}, .y = {&emitter, back.output()}};
  for (int input = 0; input < function->arity; ++input) {
    terms.x[input] = {&emitter, back.input(input)};
  }
  for (int input = 0; input < function->arity; ++input) {
    const auto gradient = function->gradients[input];
    if (gradient == nullptr || !back.Wants(input)) continue;
    back.Give(input, back.SumTo(gradient(terms).value, back.shape(back.input(input))));
  }
}

void Define(OpTable& table, const ScalarFunction& function) {
  using enum Precision;
  OpDefinition definition = {.inputs = function.arity,
                             .infer = std::bind_front(InferScalarFunction, &function),
                             .sharding = std::bind_front(ScalarFunctionSharding, &function),
                             .precisions = {{kEither}, {function.gives_f32 ? kF32 : kEither}}};
  if (std::ranges::any_of(function.gradients, [](auto gradient) { return gradient != nullptr; })) {
    definition.gradient = std::bind_front(ScalarFunctionGradient, &function);
  }
  table.Define(function.handle(), std::move(definition));

  // A field with attributes of its own, as gelu's has, needs a JobOp that reads them.
  const auto* field = proto::Op::descriptor()->FindFieldByName(std::string(function.kind.name()));
  if (field == nullptr || field->message_type() != proto::Plain::descriptor()) return;
  table.Define(static_cast<proto::Op::KindCase>(field->number()),
               {function.arity, function.arity, std::bind_front(BuildScalarFunction, &function)});
}

// The dtype of a step's result, given those of the steps before it.
std::optional<DType> InferStep(const ChainStep& step, const InputTypes& inputs,
                               std::span<const DType> earlier) {
  const ScalarFunction* function = FindScalarFunction(step.function);
  if (function == nullptr || step.arguments.size() != function->arity ||
      step.factor.has_value() != (step.function == ops::kScale)) {
    return std::nullopt;
  }
  std::vector<DType> dtypes;
  for (const auto& [is_step, index] : step.arguments) {
    if (index < 0 || index >= (is_step ? earlier.size() : inputs.size())) return std::nullopt;
    dtypes.push_back(is_step ? earlier[index] : inputs[index].dtype);
    if (IsInteger(dtypes.back())) return std::nullopt;
  }
  return step.function == ops::kIdentity ? DType::kF32 : ResultDType(*function, dtypes);
}

Inferred InferChain(const Op& op, const InputTypes& inputs) {
  const auto& chain = op.As<ops::Chain>();
  const std::optional<Shape> shape = BroadcastShapes(inputs);
  const auto dropouts =
      std::ranges::count(chain.steps, OpKind(ops::kDropout), &ChainStep::function);
  if (!shape || chain.steps.size() > kMostChainSteps || inputs.size() > kMostChainInputs ||
      dropouts != (chain.dropout ? 1 : 0)) {
    return std::nullopt;
  }
  std::vector<DType> results;
  OutputTypes types;
  for (const ChainStep& step : chain.steps) {
    const std::optional<DType> dtype = InferStep(step, inputs, results);
    if (!dtype || (step.output && step.output.index != types.size())) return std::nullopt;
    results.push_back(*dtype);
    if (step.output) types.push_back({*dtype, *shape});
  }
  const auto sums = std::ranges::count_if(chain.steps, &ChainStep::sums);
  if (!AssignSlots(chain) || sums > (shape->empty() ? 0 : kMostChainSums)) return std::nullopt;
  if (sums > 0) types.insert(types.end(), sums, ColumnSumsOf(*shape));
  return types;
}

}  // namespace

void DefineScalarFunctionOps(OpTable& table) {
  for (const ScalarFunction& function : ScalarFunctions()) {
    if (!function.is_special) Define(table, function);
  }
  table.Define(ops::kChain,
               {.variadic = true,
                .infer = InferChain,
                .precisions = {{Precision::kEither}, {Precision::kEither}},
                .reads_step = [](const Op& op) { return op.As<ops::Chain>().dropout.has_value(); },
                .is_fused = Always});
}

}  // namespace troupe
