#include "runtime/kernels/chain_plan.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "runtime/kernels/broadcast.h"

namespace troupe {
namespace {

KernelSpec EpilogueOf(const KernelSpec& spec) {
  using Function = ChainStep::Function;
  KernelSpec chain = {.kind = "chain", .inputs = {spec.outputs.back()}, .outputs = spec.outputs};
  std::vector<ChainStep> steps;
  if (spec.inputs.size() > 2) {
    chain.inputs.push_back(spec.inputs[2]);
    steps.push_back({Function::kAdd, 1, false, spec.outputs.size() > 1 ? 1 : ChainStep::kNone});
  }
  if (spec.attributes.Has("activation")) {
    steps.push_back({static_cast<Function>(spec.attributes.Integer("activation"))});
  }
  steps.back().output = 0;
  chain.attributes = WithSteps({}, steps);
  return chain;
}

}  // namespace

ChainPlan PlanChain(const KernelSpec& spec) {
  const Shape& shape = spec.outputs[0].shape;
  const std::vector<ChainStep> steps = StepsOf(spec.kind, spec.attributes);
  ChainPlan plan = {.count = ElementCount(shape), .length = static_cast<int>(steps.size())};
  std::ranges::copy(steps, plan.steps);
  for (size_t input = 0; input < spec.inputs.size(); ++input) {
    plan.walks[input] =
        Coalesce<1>(shape, {BroadcastStrides(spec.inputs[input].shape, shape.size())});
  }
  if (spec.attributes.Has("rate")) {
    plan.dropout = PlanDropoutMask(spec.outputs[0], spec.attributes.Real("rate"), spec.attributes);
  }
  return plan;
}

void AddChainKinds(KernelTable& table, const KernelTable::Factory& chain,
                   const KernelTable::Factory& integers) {
  const OperandTypes reals = {{kReals}, {kReals}};
  table.Add("chain", reals, chain);
  for (const std::string_view kind : ChainableKinds()) table.Add(std::string(kind), reals, chain);
  for (const char* kind : {"add", "sub", "mul", "neg"}) {
    table.Add(kind, {{kReals | kIntegers}, {kReals | kIntegers}}, [=](const KernelSpec& spec) {
      return IsFloat(spec.outputs[0].dtype) ? chain(spec) : integers(spec);
    });
  }
}

KernelOrError ProductThenChain(const KernelSpec& spec, const KernelTable::Factory& product,
                               const KernelTable::Factory& chain) {
  if (spec.inputs.size() == 2 && !spec.attributes.Has("activation")) return product(spec);
  KernelSpec plain = spec;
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
