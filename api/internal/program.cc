#include "api/internal/program.h"

#include <algorithm>
#include <iostream>
#include <set>
#include <utility>

#include "comm/host_collectives.h"
#include "job/kinds/step.h"
#include "job/layout/reshard.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"
#include "job/passes/verify.h"
#include "job/plan/plan.h"

namespace troupe::api {
namespace {

KernelSpec SpecOf(const proto::Instruction& instruction) {
  const auto convert = [](const proto::Operand& planned) {
    const Region region = RegionOf(planned);
    const Shape whole(planned.logical_shape().begin(), planned.logical_shape().end());
    return Operand{static_cast<DType>(planned.dtype()), region.shape, region.start, whole};
  };
  KernelSpec spec{ReadOp(instruction.kernel())};
  std::ranges::transform(instruction.input(), std::back_inserter(spec.inputs), convert);
  std::ranges::transform(instruction.output(), std::back_inserter(spec.outputs), convert);
  return spec;
}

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
    std::vector<proto::Instruction> instructions;
    engine.Lower(graph, other, &instructions);
    for (const proto::Instruction& instruction : instructions) {
      if (!instruction.has_kernel()) continue;
      TROUPE_RETURN_IF_ERROR(rank.device->NewKernel(SpecOf(instruction)).status());
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Program>> Program::Compile(Engine& engine,
                                                          const troupe::Graph& graph,
                                                          std::span<const Site> sites) {
  TROUPE_RETURN_IF_ERROR(Verify(graph, "an eager op"));
  TROUPE_RETURN_IF_ERROR(CheckOtherRanks(engine, graph));
  std::vector<proto::Instruction> instructions;
  const proto::Plan plan = engine.Lower(graph, engine.rank().index(), &instructions);

  auto program = std::make_shared<Program>();
  program->variable_count_ = graph.variables.size();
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
        FormOf(graph, graph.outputs[index].value, sites),
        output.has_shard() ? Place{output.shard().buffer(), output.shard().offset()} : Place());
  }
  for (const proto::Instruction& instruction : instructions) {
    TROUPE_RETURN_IF_ERROR(program->Bind(engine, instruction, program->steps_.emplace_back()));
  }
  if (Communicates(graph)) TROUPE_RETURN_IF_ERROR(program->Connect(engine, plan));
  return program;
}

absl::Status Program::Bind(Engine& engine, const proto::Instruction& instruction, Step& step) {
  for (const auto* operands : {&instruction.input(), &instruction.output()}) {
    for (const proto::Operand& operand : *operands) {
      step.operands.push_back({operand.buffer(), operand.offset()});
    }
  }
  step.pointers.resize(step.operands.size());
  step.inputs = instruction.input_size();
  if (instruction.has_collective()) {
    step.collective = instruction;
    return absl::OkStatus();
  }
  KernelSpec spec = SpecOf(instruction);
  accepted_.push_back(instruction.kernel().fault());
  spec.id = std::ssize(accepted_);
  if (instruction.kernel().has_workspace()) {
    step.workspace = instruction.kernel().workspace();
    spec.workspace_bytes = sources_[step.workspace].bytes;
  }
  TROUPE_ASSIGN_OR_RETURN(step.kernel, engine.rank().device->NewKernel(spec));
  return absl::OkStatus();
}

absl::Status Program::Connect(Engine& engine, const proto::Plan& plan) {
  std::vector<Transport::Group> groups(plan.group_size());
  for (int index = 0; index < plan.group_size(); ++index) {
    groups[index].assign(plan.group(index).rank().begin(), plan.group(index).rank().end());
  }
  std::set<int> peers;
  for (const Step& step : steps_) {
    const proto::Collective& collective = step.collective.collective();
    for (const auto* ranks : {&collective.send_to(), &collective.receive_from()}) {
      peers.insert(ranks->begin(), ranks->end());
    }
  }
  const std::vector<int> ordered(peers.begin(), peers.end());
  TROUPE_ASSIGN_OR_RETURN(groups_, engine.rank().device_transport().Connect(groups, ordered));
  return absl::OkStatus();
}

absl::StatusOr<DataList> Program::Run(Engine& engine, std::span<const Data* const> variables,
                                      int64_t step_number) {
  Launch launch = engine.NewLaunch(step_number);
  TROUPE_RETURN_IF_ERROR(launch.stream->Bind());
  absl::InlinedVector<std::shared_ptr<Memory>, 8> allocated(sources_.size());
  absl::InlinedVector<std::byte*, 8> addresses(sources_.size());
  for (size_t index = 0; index < sources_.size(); ++index) {
    const Source& source = sources_[index];
    if (source.variable >= 0) {
      addresses[index] = variables[source.variable]->address();
      continue;
    }
    TROUPE_ASSIGN_OR_RETURN(allocated[index], engine.Allocate(source.bytes));
    addresses[index] = allocated[index]->address;
  }

  for (const size_t variable : changed_variables_) ++variables[variable]->memory->version;
  for (Step& step : steps_) {
    for (size_t index = 0; index < step.operands.size(); ++index) {
      step.pointers[index] = addresses[step.operands[index].buffer] + step.operands[index].offset;
    }
    launch.inputs = std::span(step.pointers).first(step.inputs);
    launch.outputs = std::span(step.pointers).subspan(step.inputs);
    Launch own = launch;
    if (step.workspace >= 0) {
      own.workspace = std::span(addresses[step.workspace], sources_[step.workspace].bytes);
    }
    TROUPE_RETURN_IF_ERROR(step.kernel ? step.kernel->Run(own) : Communicate(engine, step));
  }
  for (const std::string& fallback : engine.rank().device->TakeFallbacks()) {
    std::cerr << "troupe: note: " << fallback << '\n';
  }
  if (may_fault_) TROUPE_RETURN_IF_ERROR(CollectFault(engine, launch.fault));

  DataList results;
  for (const auto& [form, place] : outputs_) {
    if (place.buffer < 0) {
      TROUPE_ASSIGN_OR_RETURN(results.emplace_back(), engine.Allocate(form));
    } else if (const int variable = sources_[place.buffer].variable; variable >= 0) {
      const Data& viewed = *variables[variable];
      results.push_back({form, viewed.memory, viewed.offset + place.offset});
    } else {
      results.push_back({form, allocated[place.buffer], place.offset});
    }
  }
  return results;
}

absl::Status Program::Communicate(Engine& engine, const Step& step) const {
  using Collective = proto::Collective;
  const proto::Instruction& instruction = step.collective;
  const Collective& call = instruction.collective();
  Transport& transport = engine.rank().device_transport();
  Stream& stream = engine.stream();
  if (call.kind() == Collective::ALL_TO_ALL || call.kind() == Collective::SEND_RECEIVE) {
    std::vector<Transport::Message> sends(call.send_to_size());
    std::vector<Transport::Message> receives(call.receive_from_size());
    for (int at = 0; at < sends.size(); ++at) {
      sends[at] = {call.send_to(at), step.pointers[at], BytesOf(instruction.input(at))};
    }
    for (int at = 0; at < receives.size(); ++at) {
      receives[at] = {call.receive_from(at), step.pointers[step.inputs + at],
                      BytesOf(instruction.output(at))};
    }
    return transport.Exchange(sends, receives, stream);
  }
  const Transport::GroupId group = groups_[call.group()];
  const auto dtype = static_cast<DType>(instruction.input(0).dtype());
  const void* from = step.pointers[0];
  void* to = step.pointers[1];
  if (call.kind() == Collective::ALL_REDUCE) {
    return transport.AllReduce(group, from, to, call.count(0), dtype, stream);
  }
  return call.kind() == Collective::ALL_GATHER
             ? transport.AllGather(group, from, to, call.count(), dtype, stream)
             : transport.ReduceScatter(group, from, to, call.count(), dtype, stream);
}

// One rank's bad label must fail the op on all, or the others would wait for it in a later one.
absl::Status Program::CollectFault(Engine& engine, Fault* fault) const {
  Fault seen;
  TROUPE_RETURN_IF_ERROR(engine.Copy(&seen, fault, sizeof(Fault)));
  absl::Status mine;
  if (seen.kernel != 0) {
    mine =
        absl::OutOfRangeError(absl::StrCat(accepted_[seen.kernel - 1], ", but got ", seen.value));
    const Fault none;
    TROUPE_RETURN_IF_ERROR(engine.Copy(fault, &none, sizeof(Fault)));
  }
  Transport& host = *engine.rank().host;
  return host.size() == 1 ? mine : AgreeOn(host, mine);
}

}  // namespace troupe::api
