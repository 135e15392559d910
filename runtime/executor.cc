#include "runtime/executor.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "comm/host_collectives.h"
#include "job/plan.h"

namespace troupe {
namespace {

// The host queues the next step while the device works on this one.
constexpr int64_t kStepsInFlight = 2;

std::vector<Operand> OperandsOf(const google::protobuf::RepeatedPtrField<proto::Operand>& planned) {
  std::vector<Operand> operands;
  operands.reserve(planned.size());
  for (const proto::Operand& operand : planned) {
    Region region = RegionOf(operand);
    operands.push_back({static_cast<DType>(operand.dtype()),
                        std::move(region.shape),
                        std::move(region.start),
                        {operand.logical_shape().begin(), operand.logical_shape().end()}});
  }
  return operands;
}

}  // namespace

struct Executor::Address {
  std::byte* first_slot = nullptr;
  int64_t slot_bytes = 0;
  int64_t slots = 1;
  int64_t pieces_per_step = 1;

  std::byte* At(int64_t step, int64_t micro_batch) const {
    if (slots == 1) return first_slot;
    const int64_t piece = step * pieces_per_step + (pieces_per_step > 1 ? micro_batch : 0);
    return first_slot + piece % slots * slot_bytes;
  }
};

struct Executor::Bound {
  const proto::Instruction* instruction = nullptr;
  std::vector<Address> addresses;  // Of the inputs, then the outputs.
  std::vector<void*> pointers;     // The same, for the current firing.

  std::unique_ptr<Kernel> kernel;
  bool collects_faults = false;
  std::vector<Transport::Message> messages;  // Of an exchange, in the order of the operands.
  Region region;                             // Of a load.
};

Executor::Executor(Setup setup) : setup_(std::move(setup)), plan_(*setup_.plan) {}
Executor::~Executor() = default;

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(Setup setup) {
  Transport& host = *setup.rank->host;
  std::unique_ptr<Executor> executor(new Executor(std::move(setup)));
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, executor->Prepare()));
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, executor->Connect()));
  return executor;
}

absl::Status Executor::Connect() {
  std::vector<Transport::Group> groups;
  for (const proto::Group& group : plan_.group()) {
    groups.emplace_back(group.rank().begin(), group.rank().end());
  }
  std::set<int> peers;
  for (const std::vector<Bound>& actor : actors_) {
    for (const Bound& bound : actor) {
      for (const Transport::Message& message : bound.messages) peers.insert(message.peer);
    }
  }
  TROUPE_ASSIGN_OR_RETURN(groups_, setup_.rank->device_transport().Connect(
                                       groups, std::vector<int>(peers.begin(), peers.end())));
  return absl::OkStatus();
}

absl::Status Executor::Prepare() {
  Rank& rank = *setup_.rank;
  TROUPE_ASSIGN_OR_RETURN(host_memory_, rank.device->AllocateHost(plan_.memory().host_bytes()));
  TROUPE_ASSIGN_OR_RETURN(faults_, FaultWatch::Create(*rank.device));
  for (const proto::Actor& actor : plan_.actor()) {
    std::vector<Bound>& instructions = actors_.emplace_back();
    for (const proto::Instruction& instruction : actor.instruction()) {
      absl::StatusOr<Bound> bound = Bind(instruction);
      if (!bound.ok()) return Annotate(bound.status(), instruction.name());
      instructions.push_back(*std::move(bound));
    }
  }
  Runner::Callbacks callbacks = {
      .fire = [this](const Firing& firing) { return Fire(firing); },
      .on_failure = [&rank](const absl::Status& status) { rank.device_transport().Abort(status); }};
  TROUPE_ASSIGN_OR_RETURN(runner_,
                          Runner::Start(ProgramOf(plan_), rank.streams, std::move(callbacks)));
  return absl::OkStatus();
}

Executor::Address Executor::AddressOf(const proto::Operand& operand) const {
  const proto::PlannedBuffer& buffer = plan_.buffer(operand.buffer());
  return {buffer.space() == proto::PlannedBuffer::HOST
              ? host_memory_.get() + buffer.offset() + operand.offset()
              : setup_.arena->AddressOf(plan_, operand),
          buffer.bytes(), buffer.slots(), buffer.per_micro_batch() ? plan_.micro_batches() : 1};
}

absl::StatusOr<Executor::Bound> Executor::Bind(const proto::Instruction& instruction) {
  Bound bound{&instruction};
  for (const proto::Operand& input : instruction.input())
    bound.addresses.push_back(AddressOf(input));
  for (const proto::Operand& output : instruction.output())
    bound.addresses.push_back(AddressOf(output));
  bound.pointers.resize(bound.addresses.size());
  if (instruction.has_kernel()) {
    const proto::KernelCall& call = instruction.kernel();
    KernelSpec spec{call.kind(), ReadAttributes(call), OperandsOf(instruction.input()),
                    OperandsOf(instruction.output())};
    if (!call.fault().empty()) spec.id = faults_->AddKernel(call.fault());
    TROUPE_ASSIGN_OR_RETURN(bound.kernel, setup_.rank->device->NewKernel(spec));
    bound.collects_faults = call.kind() == "read_fault";
  } else if (instruction.has_load()) {
    bound.region = RegionOf(instruction.output(0));
  }
  const proto::Collective& collective = instruction.collective();
  for (int index = 0; index < collective.send_to_size(); ++index) {
    bound.messages.push_back(
        {collective.send_to(index), nullptr, BytesOf(instruction.input(index))});
  }
  for (int index = 0; index < collective.receive_from_size(); ++index) {
    bound.messages.push_back(
        {collective.receive_from(index), nullptr, BytesOf(instruction.output(index))});
  }
  return bound;
}

absl::Status Executor::Fire(const Firing& firing) {
  const proto::Actor& actor = plan_.actor(firing.actor);
  Trace* trace = setup_.trace;
  const auto begin = [&](const proto::Collective* collective) {
    return Trace::Span{firing.actor, collective, firing.step, firing.index,
                       trace != nullptr ? Trace::Clock::now() : Trace::Clock::time_point()};
  };
  const Trace::Span whole = begin(nullptr);
  if (setup_.before_firing) setup_.before_firing(plan_.rank(), actor);
  Launch launch{.stream = setup_.rank->streams[actor.stream()],
                .fault = faults_->fault(),
                .step = firing.step,
                .micro_batch = firing.index};
  if (actor.stream() == proto::Actor::COMPUTE) launch.workspace = setup_.arena->workspace();
  for (Bound& bound : actors_[firing.actor]) {
    for (size_t index = 0; index < bound.pointers.size(); ++index) {
      bound.pointers[index] = bound.addresses[index].At(firing.step, firing.index);
    }
    const size_t inputs = bound.instruction->input_size();
    launch.inputs = std::span(bound.pointers).first(inputs);
    launch.outputs = std::span(bound.pointers).subspan(inputs);
    if (!bound.instruction->has_collective()) {
      TROUPE_RETURN_IF_ERROR(Execute(bound, launch));
      continue;
    }
    const Trace::Span span = begin(&bound.instruction->collective());
    TROUPE_RETURN_IF_ERROR(Communicate(bound, launch));
    if (trace != nullptr) trace->Record(span);
  }
  if (trace != nullptr) trace->Record(whole);
  return absl::OkStatus();
}

absl::Status Executor::Execute(Bound& bound, const Launch& launch) {
  if (bound.collects_faults) TROUPE_RETURN_IF_ERROR(faults_->Collect(launch.step, *launch.stream));
  if (bound.kernel != nullptr) return bound.kernel->Run(launch);
  const proto::Instruction& instruction = *bound.instruction;
  const proto::Operand& output = instruction.output(0);
  if (instruction.has_copy()) {
    return launch.stream->Copy(launch.outputs[0], launch.inputs[0], BytesOf(output));
  }
  const proto::Load& load = instruction.load();
  bound.region.start[0] = output.start(0) + launch.micro_batch * load.rows_per_micro_batch();
  const absl::Status status =
      setup_.read(load.input(), launch.step, bound.region, launch.outputs[0]);
  if (!status.ok()) {
    std::memset(launch.outputs[0], 0, BytesOf(output));
    faults_->NoteUnreadable(launch.step, status);
  }
  return absl::OkStatus();
}

absl::Status Executor::Communicate(Bound& bound, const Launch& launch) {
  const proto::Collective& collective = bound.instruction->collective();
  Transport& transport = setup_.rank->device_transport();
  if (!bound.messages.empty()) {
    for (size_t index = 0; index < bound.messages.size(); ++index) {
      bound.messages[index].data = bound.pointers[index];
    }
    const std::span<const Transport::Message> messages = bound.messages;
    return transport.Exchange(messages.first(launch.inputs.size()),
                              messages.subspan(launch.inputs.size()), *launch.stream);
  }
  const Transport::GroupId group = groups_[collective.group()];
  const auto dtype = static_cast<DType>(bound.instruction->input(0).dtype());
  const void* input = launch.inputs[0];
  void* output = launch.outputs[0];
  switch (collective.kind()) {
    case proto::Collective::ALL_REDUCE:
      return transport.AllReduce(group, input, output, collective.count(0), dtype, *launch.stream);
    case proto::Collective::REDUCE_SCATTER:
      return transport.ReduceScatter(group, input, output, collective.count(), dtype,
                                     *launch.stream);
    default:
      return transport.AllGather(group, input, output, collective.count(), dtype, *launch.stream);
  }
}

absl::Status Executor::Run(int64_t count, const std::function<void(int64_t)>& after_step) {
  const int64_t end = finished_steps_ + count;
  while (finished_steps_ < end) {
    const int64_t step = finished_steps_;
    const int64_t admitted = step + std::min(kStepsInFlight, end - step);
    runner_->Admit(admitted);
    TROUPE_RETURN_IF_ERROR(runner_->Await(step + 1));
    ++finished_steps_;
    if (Metric("faults") != 0) {
      const absl::Status mine = faults_->StatusAfter(step);
      TROUPE_RETURN_IF_ERROR(runner_->Await(admitted));
      return AgreeOn(*setup_.rank->host, mine);
    }
    after_step(step);
  }
  return absl::OkStatus();
}

bool Executor::HasMetric(std::string_view name) const {
  return std::ranges::find(plan_.metric(), name) != plan_.metric().end();
}

double Executor::Metric(std::string_view name) const {
  const auto* report =
      reinterpret_cast<const float*>(AddressOf(plan_.report()).At(finished_steps_ - 1, 0));
  return report[std::ranges::find(plan_.metric(), name) - plan_.metric().begin()];
}

}  // namespace troupe
