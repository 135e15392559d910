#include "api/internal/program.h"

#include <algorithm>
#include <set>
#include <utility>

#include "comm/host_collectives.h"
#include "job/kinds/step.h"
#include "job/layout/reshard.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"
#include "job/passes/verify.h"

namespace troupe::api {
namespace {

// Whether any rank does, which every rank can tell from the graph.
bool Communicates(const troupe::Graph& graph) {
  const auto sends = [](const ReshardStep& step) { return step.kind != ReshardStep::Kind::kLocal; };
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return node.Is(ops::kReshard) && std::ranges::any_of(PlanReshard(graph.shape(node.inputs[0]),
                                                                     graph.layout(node.inputs[0]),
                                                                     graph.layout(node.outputs[0])),
                                                         sends);
  });
}

// A rank also tries the kernels of the placements that it is not in, so that all refuse alike.
absl::Status CheckOtherRanks(Engine& engine, const troupe::Graph& graph) {
  const Rank& rank = engine.rank();
  std::set<int> others;
  for (const Node& node : graph.nodes) {
    if (!node.placement->Contains(rank.index())) others.insert(node.placement->ranks()[0]);
  }
  for (const int other : others) {
    Instructions instructions;
    const proto::Plan plan = engine.Lower(graph, other, &instructions);
    TROUPE_RETURN_IF_ERROR(Bind(instructions, plan, *rank.device, engine.faults()).status());
  }
  return absl::OkStatus();
}

// One rank's bad label must fail the op on all, or the others would wait for it in a later one.
absl::Status CheckFaults(Engine& engine) {
  FaultWatch& faults = engine.faults();
  TROUPE_RETURN_IF_ERROR(faults.Collect(0, engine.stream()));
  TROUPE_RETURN_IF_ERROR(engine.stream().Synchronize());
  const absl::Status mine = faults.StatusAfter(0);
  if (!mine.ok()) TROUPE_RETURN_IF_ERROR(faults.Clear(engine.stream()));
  Transport& host = *engine.rank().host;
  return host.size() == 1 ? mine : AgreeOn(host, mine);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Program>> Program::Compile(Engine& engine,
                                                          const troupe::Graph& graph,
                                                          std::span<const Location> locations) {
  TROUPE_RETURN_IF_ERROR(Verify(graph, "an eager op"));
  TROUPE_RETURN_IF_ERROR(CheckOtherRanks(engine, graph));
  Instructions instructions;
  const proto::Plan plan = engine.Lower(graph, engine.rank().index(), &instructions);

  auto program = std::make_shared<Program>(engine, plan.buffer_size());
  program->may_fault_ = std::ranges::any_of(
      graph.nodes, [](const Node& node) { return DefinitionOf(node).accepts != nullptr; });
  for (const proto::PlannedBuffer& buffer : plan.buffer()) {
    program->sources_.push_back({.bytes = buffer.bytes()});
  }
  for (int index = 0; index < plan.variable_size(); ++index) {
    const proto::StoredTensor& variable = plan.variable(index);
    if (variable.has_shard()) program->sources_[variable.shard().buffer()].variable = index;
  }
  for (const Node& node : graph.nodes) {
    if (DefinitionOf(node).storage != OpDefinition::Storage::kInPlace) continue;
    for (const ValueId changed : std::span(node.inputs).last(node.outputs.size())) {
      const auto variable = std::ranges::find(graph.variables, changed, &Variable::value);
      program->changed_variables_.push_back(variable - graph.variables.begin());
    }
  }
  for (int index = 0; index < plan.output_size(); ++index) {
    const proto::StoredTensor& output = plan.output(index);
    program->outputs_.emplace_back(
        SpecOf(graph, graph.outputs[index].value, locations),
        output.has_shard() ? Place{output.shard().buffer(), output.shard().offset()} : Place());
  }
  TROUPE_ASSIGN_OR_RETURN(program->instructions_,
                          Bind(instructions, plan, *engine.rank().device, engine.faults()));
  if (Communicates(graph)) {
    TROUPE_RETURN_IF_ERROR(program->interpreter_.Connect(plan, {&program->instructions_, 1}));
  }
  return program;
}

absl::StatusOr<DataList> Program::Run(Engine& engine, std::span<const Data* const> variables,
                                      const StepSettings& settings) {
  Stream& stream = engine.stream();
  TROUPE_RETURN_IF_ERROR(stream.Bind());
  absl::InlinedVector<std::shared_ptr<Memory>, 8> allocated(sources_.size());
  for (size_t index = 0; index < sources_.size(); ++index) {
    const Source& source = sources_[index];
    if (source.variable < 0) {
      TROUPE_ASSIGN_OR_RETURN(allocated[index], engine.Allocate(source.bytes));
    }
    interpreter_.buffer(index).first_slot =
        source.variable < 0 ? allocated[index]->address : variables[source.variable]->address();
  }

  for (const size_t variable : changed_variables_) ++variables[variable]->memory->version;
  TROUPE_RETURN_IF_ERROR(interpreter_.Run(instructions_, {&stream, engine.workspace(), settings}));
  for (const std::string& fallback : engine.rank().device->TakeFallbacks()) PrintNotice(fallback);
  if (may_fault_) TROUPE_RETURN_IF_ERROR(CheckFaults(engine));

  DataList results;
  for (const auto& [spec, place] : outputs_) {
    if (place.buffer < 0) {
      TROUPE_ASSIGN_OR_RETURN(results.emplace_back(), engine.Allocate(spec));
    } else if (const int variable = sources_[place.buffer].variable; variable >= 0) {
      const Data& viewed = *variables[variable];
      results.push_back({spec, viewed.memory, viewed.offset + place.offset});
    } else {
      results.push_back({spec, allocated[place.buffer], place.offset});
    }
  }
  return results;
}

}  // namespace troupe::api
