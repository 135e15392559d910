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
    steps.push_back(
        {.function = ScalarFunction::kAdd,
         .input = 1,
         .output = matmul.preactivation ? matmul.preactivation.index : ChainStep::kNone});
  }
  if (matmul.activation) steps.push_back({*matmul.activation});
  steps.back().output = 0;
  return {ops::kChain({std::move(steps)}), std::move(inputs), spec.outputs};
}

}  // namespace

ChainPlan PlanChain(const KernelSpec& spec) {
  const Shape& shape = spec.outputs[0].shape;
  const auto [steps, dropout] = AsChain(spec.op);
  ChainPlan plan = {.count = ElementCount(shape), .length = static_cast<int>(steps.size())};
  std::ranges::copy(steps, plan.steps);
  for (size_t input = 0; input < spec.inputs.size(); ++input) {
    plan.walks[input] =
        Coalesce<1>(shape, {BroadcastStrides(spec.inputs[input].shape, shape.size())});
  }
  if (dropout) plan.dropout = PlanDropoutMask(spec.outputs[0], dropout->rate, dropout->random);
  return plan;
}

void AddChainKinds(KernelTable& table, const KernelTable::Factory& chain,
                   const KernelTable::Factory& integers) {
  const OperandTypes floats = {{kF32OrBF16}, {kF32OrBF16}};
  table.Add(ops::kChain, floats, chain);
  for (const ScalarFunctionRow& row : kScalarFunctions) {
    if (row.kind != ops::kIdentity) table.Add(row.kind, floats, chain);
  }
  for (OpKind kind : {ops::kAdd, ops::kSub, ops::kMul, ops::kNeg}) {
    table.Add(kind, {{kF32OrBF16 | kIntegers}, {kF32OrBF16 | kIntegers}}, [=](const KernelSpec& spec) {
      return IsFloat(spec.outputs[0].dtype) ? chain(spec) : integers(spec);
    });
  }
}

KernelOrError ProductThenChain(const KernelSpec& spec, const KernelTable::Factory& product,
                               const KernelTable::Factory& chain) {
  ops::Matmul matmul = spec.op.As<ops::Matmul>();
  if (!matmul.bias && !matmul.activation) return product(spec);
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
