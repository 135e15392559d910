#include "runtime/kernels/chain_plan.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "job/kinds/chain.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "runtime/kernels/broadcast.h"

namespace troupe {
namespace {

KernelSpec EpilogueOf(const KernelSpec& spec) {
  const auto& matmul = spec.op.As<ops::Matmul>();
  std::vector<Operand> inputs = {spec.outputs.back()};
  std::vector<ChainStep> steps;
  if (matmul.bias) {
    inputs.push_back(spec.inputs[matmul.bias.index]);
    steps.push_back({ops::kAdd, {FromInput(0), FromInput(1)}, matmul.preactivation});
  }
  if (matmul.activation) {
    steps.push_back({*matmul.activation, {matmul.bias ? FromStep(0) : FromInput(0)}});
  }
  steps.back().output = {0};
  return {ops::kChain({std::move(steps)}), std::move(inputs), spec.outputs};
}

ChainPlan::Step PlanStep(const ChainStep& step, int position, const std::vector<int>& slots) {
  using enum ChainPlan::From;
  ChainPlan::Step planned = {.function = ScalarFunctionIndex(step.function),
                             .rounds = step.rounds,
                             .slot = slots[position],
                             .output = step.output.index,
                             .factor = step.factor.value_or(1)};
  ChainPlan::Argument* argument = planned.arguments;
  for (const auto& [is_step, index] : step.arguments) {
    if (!is_step) {
      *argument++ = {kInput, static_cast<uint8_t>(index)};
    } else if (index + 1 == position) {
      *argument++ = {kPreviousStep};
    } else {
      *argument++ = {kSlot, static_cast<uint8_t>(slots[index])};
    }
  }
  if (step.function == ops::kScale) *argument = {kFactor};
  if (step.function == ops::kDropout) *argument = {kDropout};
  return planned;
}

OperandTypes TypesOf(const ScalarFunction& function) {
  using enum ScalarFunction::DTypes;
  constexpr DTypeSet kBools = Only(DType::kBool);
  if (function.selects()) return {{kBools, kAnyDType}, {kAnyDType}};
  if (function.dtypes == kEquality) return {{kAnyDType}, {kBools}};
  const DTypeSet taken = function.dtypes == kFloats ? kF32OrBF16 : kF32OrBF16 | kIntegers;
  return {{taken}, {function.compares() ? kBools : taken}};
}

}  // namespace

ChainPlan PlanChain(const KernelSpec& spec) {
  const Shape& shape = spec.outputs[0].shape;
  const ops::Chain chain = AsChain(spec.op);
  const std::vector<int> slots = AssignSlots(chain).value();
  ChainPlan plan = {.count = ElementCount(shape), .length = static_cast<int>(chain.steps.size())};
  for (int step = 0; step < plan.length; ++step) {
    plan.steps[step] = PlanStep(chain.steps[step], step, slots);
    if (chain.steps[step].sums) plan.steps[step].sum = plan.sums++;
  }
  for (size_t input = 0; input < spec.inputs.size(); ++input) {
    plan.walks[input] =
        Coalesce<1>(shape, {BroadcastStrides(spec.inputs[input].shape, shape.size())});
    plan.input_is_bool[input] = spec.inputs[input].dtype == DType::kBool;
  }
  for (size_t output = 0; output + plan.sums < spec.outputs.size(); ++output) {
    plan.output_is_bool[output] = spec.outputs[output].dtype == DType::kBool;
  }
  if (const auto& dropout = chain.dropout) {
    plan.dropout = PlanDropoutMask(spec.outputs[0], dropout->rate, dropout->random);
  }
  return plan;
}

void AddChainKinds(KernelTable& table, const KernelTable::Factory& chain,
                   const KernelTable::Factory& integers) {
  constexpr DTypeSet kChainable = kF32OrBF16 | Only(DType::kBool);
  table.Add(ops::kChain, {{kChainable}, {kChainable}}, chain);
  for (const ScalarFunction& function : ScalarFunctions()) {
    if (function.kind == ops::kIdentity) continue;
    table.Add(function.kind, TypesOf(function), [=](const KernelSpec& spec) {
      return IsInteger(spec.inputs.back().dtype) ? integers(spec) : chain(spec);
    });
  }
}

KernelOrError ProductThenChain(const KernelSpec& spec, const KernelTable::Factory& product,
                               const KernelTable::Factory& chain) {
  ops::Matmul matmul = spec.op.As<ops::Matmul>();
  if (!matmul.has_epilogue()) return product(spec);
  matmul.bias = {};
  matmul.activation = {};
  matmul.preactivation = {};
  KernelSpec plain = spec;
  plain.op = ops::kMatmul(std::move(matmul));
  plain.inputs.resize(2);
  plain.outputs = {spec.outputs.back()};
  TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> first, product(plain));
  TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> second, chain(EpilogueOf(spec)));
  return KernelFrom([first = std::move(first), second = std::move(second)](const Launch& launch) {
    Launch part = launch;
    part.inputs = launch.inputs.first(2);
    part.outputs = launch.outputs.last(1);
    TROUPE_RETURN_IF_ERROR(first->Run(part));
    const std::array operands = {launch.outputs.back(), launch.inputs.back()};
    part.inputs = std::span(operands).first(launch.inputs.size() - 1);
    part.outputs = launch.outputs;
    return second->Run(part);
  });
}

}  // namespace troupe
