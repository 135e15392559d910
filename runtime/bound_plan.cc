#include "runtime/bound_plan.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <numeric>
#include <set>
#include <utility>

#include "job/kinds/step.h"
#include "job/ops/registry.h"
#include "job/plan/plan.h"
#include "runtime/observe/describe_rank.h"

namespace troupe {
namespace {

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

// What stands for the step in the random numbers of one iteration. Stored runs depend on it.
int64_t StepOfIteration(int64_t step, int64_t iteration) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  return static_cast<int64_t>(static_cast<uint64_t>(step) * kOdd +
                              (static_cast<uint64_t>(iteration + 1) << 32U));
}

}  // namespace

struct BoundPlan::Address {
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

struct BoundPlan::Bound {
  const proto::Instruction* instruction = nullptr;
  int op = 0;                      // For the trace.
  std::vector<Address> addresses;  // Of the inputs, then the outputs; or of a loop's own operands.
  std::vector<void*> pointers;     // The same, for the current firing.
  int64_t bytes = 0;               // Of a copy or a load.

  std::unique_ptr<Kernel> kernel;
  std::span<std::byte> own_workspace;
  bool collects_faults = false;
  bool reads_stop = false;
  std::vector<Transport::Message> messages;  // Of an exchange, in the order of the operands.
  Region region;                             // Of a load.
  std::vector<Bound> condition;
  std::vector<Bound> body;

  bool repeats = false;  // It is a kernel whose launches differ in nothing but their slots.
  // A stretch of such kernels has no instruction. They are its body, and it has a recording of them
  // for each way in which their slots can line up.
  std::vector<std::unique_ptr<Kernel>> recordings;
};

struct BoundPlan::Cursor {
  Firing firing;
  Launch launch;
  int64_t iteration = 0;  // Of the innermost loop.
  bool times_ops = false;
};

BoundPlan::BoundPlan(Setup setup)
    : setup_(std::move(setup)), plan_(*setup_.plan), streams_(StreamsFor(plan_, *setup_.rank)) {}
BoundPlan::~BoundPlan() = default;

absl::Status BoundPlan::Bind() {
  Device& device = *setup_.rank->device;
  TROUPE_ASSIGN_OR_RETURN(host_memory_, device.AllocateHost(plan_.memory().host_bytes()));
  TROUPE_ASSIGN_OR_RETURN(faults_, FaultWatch::Create(device));
  for (const proto::Actor& actor : plan_.actor()) {
    int ops = 0;
    TROUPE_ASSIGN_OR_RETURN(actors_.emplace_back(), BindAll(actor.instruction(), ops));
    if (device.records() && actor.stream() == proto::Actor::COMPUTE) {
      TROUPE_RETURN_IF_ERROR(Annotate(RecordStretches(actors_.back(), actor), actor.name()));
    }
  }
  int ops = 0;
  TROUPE_ASSIGN_OR_RETURN(opening_, BindAll(plan_.prologue(), ops));
  return absl::OkStatus();
}

int64_t BoundPlan::FiringsPerStep(const proto::Actor& actor) const {
  return actor.per_micro_batch() ? plan_.micro_batches() : 1;
}

absl::Status BoundPlan::RecordStretches(std::vector<Bound>& instructions,
                                        const proto::Actor& actor) {
  // A stretch's slots must rotate with the actor's firings.
  const auto joins = [&](const Bound& bound) {
    return bound.repeats && std::ranges::all_of(bound.addresses, [&](const Address& address) {
             return address.slots == 1 || address.pieces_per_step == FiringsPerStep(actor);
           });
  };
  std::vector<Bound> all = std::exchange(instructions, {});
  for (auto first = all.begin(); first != all.end();) {
    const auto end = std::find_if_not(first, all.end(), joins);
    if (end - first > 1) {
      Bound& stretch = instructions.emplace_back();
      stretch.body.assign(std::move_iterator(first), std::move_iterator(end));
      TROUPE_RETURN_IF_ERROR(Record(stretch, actor));
      first = end;
      continue;
    }
    TROUPE_RETURN_IF_ERROR(RecordStretches(first->condition, actor));
    TROUPE_RETURN_IF_ERROR(RecordStretches(first->body, actor));
    instructions.push_back(std::move(*first++));
  }
  return absl::OkStatus();
}

absl::Status BoundPlan::Record(Bound& stretch, const proto::Actor& actor) {
  constexpr int64_t kMostRecordings = 12;
  int64_t period = 1;
  for (const Bound& bound : stretch.body) {
    for (const Address& address : bound.addresses) {
      period = std::lcm(period, address.slots);
      if (period > kMostRecordings) return absl::OkStatus();
    }
  }
  for (int64_t number = 0; number < period; ++number) {
    const auto launches = [&](Stream& stream) {
      Cursor cursor{
          {.step = number / FiringsPerStep(actor), .index = number % FiringsPerStep(actor)},
          {.stream = &stream, .workspace = setup_.arena->workspace(), .fault = faults_->fault()}};
      return RunAll(stretch.body, cursor);
    };
    TROUPE_ASSIGN_OR_RETURN(stretch.recordings.emplace_back(),
                            setup_.rank->device->Record(launches));
  }
  return absl::OkStatus();
}

absl::Status BoundPlan::Replay(Bound& stretch, Cursor& cursor) {
  if (stretch.recordings.empty() || cursor.times_ops) return RunAll(stretch.body, cursor);
  const Firing& firing = cursor.firing;
  const int64_t per_step = FiringsPerStep(plan_.actor(firing.actor));
  const int64_t number = firing.step * per_step + firing.index % per_step;
  return stretch.recordings[number % stretch.recordings.size()]->Run(cursor.launch);
}

absl::Status BoundPlan::Connect() {
  std::vector<Transport::Group> groups;
  for (const proto::Group& group : plan_.group())
    groups.emplace_back(group.rank().begin(), group.rank().end());
  std::set<int> peers;
  ForEachCollective(plan_, [&](const proto::Collective& collective, int64_t /*times*/) {
    peers.insert(collective.send_to().begin(), collective.send_to().end());
    peers.insert(collective.receive_from().begin(), collective.receive_from().end());
  });
  TROUPE_ASSIGN_OR_RETURN(groups_, setup_.rank->device_transport().Connect(
                                       groups, std::vector<int>(peers.begin(), peers.end())));
  return absl::OkStatus();
}

BoundPlan::Address BoundPlan::AddressOf(const proto::Operand& operand) const {
  const proto::PlannedBuffer& buffer = plan_.buffer(operand.buffer());
  return {buffer.space() == proto::PlannedBuffer::HOST
              ? host_memory_.get() + buffer.offset() + operand.offset()
              : setup_.arena->AddressOf(plan_, operand),
          buffer.bytes(), buffer.slots(), buffer.per_micro_batch() ? plan_.micro_batches() : 1};
}

const float* BoundPlan::ReportOf(int64_t step) const {
  return reinterpret_cast<const float*>(AddressOf(plan_.report()).At(step, 0));
}

absl::StatusOr<std::vector<BoundPlan::Bound>> BoundPlan::BindAll(const Instructions& instructions,
                                                                 int& ops) {
  std::vector<Bound> bound(instructions.size());
  for (int index = 0; index < instructions.size(); ++index) {
    TROUPE_RETURN_IF_ERROR(
        Annotate(BindOne(instructions[index], bound[index], ops), instructions[index].name()));
    bound[index].pointers.resize(bound[index].addresses.size());
  }
  return bound;
}

absl::Status BoundPlan::BindOne(const proto::Instruction& instruction, Bound& bound, int& ops) {
  bound.instruction = &instruction;
  if (instruction.has_loop()) {
    const proto::LoopCall& loop = instruction.loop();
    bound.addresses = {AddressOf(loop.iterations()), AddressOf(loop.more())};
    TROUPE_ASSIGN_OR_RETURN(bound.condition, BindAll(loop.condition(), ops));
    TROUPE_ASSIGN_OR_RETURN(bound.body, BindAll(loop.body(), ops));
    return absl::OkStatus();
  }
  bound.op = ops++;
  for (const proto::Operand& input : instruction.input())
    bound.addresses.push_back(AddressOf(input));
  for (const proto::Operand& output : instruction.output())
    bound.addresses.push_back(AddressOf(output));
  if (ReadOp(instruction.kernel()).Is(ops::kReadStop)) {
    bound.reads_stop = true;
  } else if (instruction.has_kernel()) {
    const proto::KernelCall& call = instruction.kernel();
    KernelSpec spec{ReadOp(call), OperandsOf(instruction.input()),
                    OperandsOf(instruction.output())};
    if (const int64_t bytes = OwnWorkspaceBytes(plan_, call); bytes > 0) {
      proto::Operand whole;
      whole.set_buffer(call.workspace());
      bound.own_workspace = {AddressOf(whole).first_slot, static_cast<size_t>(bytes)};
      spec.workspace_bytes = bytes;
    }
    if (!call.fault().empty()) spec.id = faults_->AddKernel(call.fault());
    TROUPE_ASSIGN_OR_RETURN(bound.kernel, setup_.rank->device->NewKernel(spec));
    bound.collects_faults = ReadOp(call).Is(ops::kReadFault);
    bound.repeats = !bound.collects_faults && !ReadsStep(spec.op);
  } else if (instruction.has_collective()) {
    const proto::Collective& collective = instruction.collective();
    for (int index = 0; index < collective.send_to_size(); ++index) {
      bound.messages.push_back(
          {collective.send_to(index), nullptr, BytesOf(instruction.input(index))});
    }
    for (int index = 0; index < collective.receive_from_size(); ++index) {
      bound.messages.push_back(
          {collective.receive_from(index), nullptr, BytesOf(instruction.output(index))});
    }
  } else {
    bound.region = RegionOf(instruction.output(0));
    bound.bytes = BytesOf(instruction.output(0));
  }
  return absl::OkStatus();
}

Runner::Callbacks BoundPlan::Callbacks() {
  return {.fire = [this](const Firing& firing) { return Fire(firing); },
          .on_failure =
              [this](const absl::Status& status) {
                // First, because under MPI the process ends in Abort.
                if (setup_.trace != nullptr) setup_.trace->WriteLastFirings(status);
                setup_.rank->device_transport().Abort(status);
              }};
}

absl::Status BoundPlan::Fire(const Firing& firing) {
  const proto::Actor& actor = plan_.actor(firing.actor);
  const Trace::Scope traced(setup_.trace, firing);
  if (setup_.before_firing) setup_.before_firing(plan_.rank(), actor);
  Cursor cursor{firing,
                {.stream = streams_[actor.stream()],
                 .fault = faults_->fault(),
                 .step = setup_.first_step + firing.step,
                 .micro_batch = firing.index}};
  if (actor.stream() == proto::Actor::COMPUTE) {
    cursor.launch.workspace = setup_.arena->workspace();
    if (std::exchange(opens_, false)) TROUPE_RETURN_IF_ERROR(RunAll(opening_, cursor));
  }
  cursor.times_ops = setup_.trace != nullptr && setup_.trace->TimesOps(firing);
  return RunAll(actors_[firing.actor], cursor);
}

absl::Status BoundPlan::RunAll(std::vector<Bound>& instructions, Cursor& cursor) {
  const Firing& firing = cursor.firing;
  Launch& launch = cursor.launch;
  for (Bound& bound : instructions) {
    if (bound.instruction == nullptr) {
      TROUPE_RETURN_IF_ERROR(Replay(bound, cursor));
      continue;
    }
    for (size_t index = 0; index < bound.pointers.size(); ++index) {
      bound.pointers[index] = bound.addresses[index].At(firing.step, firing.index);
    }
    const proto::Instruction& instruction = *bound.instruction;
    if (instruction.has_loop()) {
      TROUPE_RETURN_IF_ERROR(RunLoop(bound, cursor));
      continue;
    }
    const bool timed = cursor.times_ops || instruction.has_collective();
    const Trace::Scope traced(timed ? setup_.trace : nullptr, firing, bound.op);
    launch.inputs = std::span(bound.pointers).first(instruction.input_size());
    launch.outputs = std::span(bound.pointers).subspan(instruction.input_size());
    if (bound.kernel != nullptr) {
      if (bound.collects_faults)
        TROUPE_RETURN_IF_ERROR(faults_->Collect(firing.step, *launch.stream));
      Launch own = launch;
      if (!bound.own_workspace.empty()) own.workspace = bound.own_workspace;
      TROUPE_RETURN_IF_ERROR(bound.kernel->Run(own));
    } else if (bound.reads_stop) {
      const bool stop = setup_.wants_stop && setup_.wants_stop();
      TROUPE_RETURN_IF_ERROR(faults_->WriteStop(stop, launch.outputs[0], *launch.stream));
    } else if (instruction.has_copy()) {
      const int64_t row = cursor.iteration * bound.bytes;
      TROUPE_RETURN_IF_ERROR(launch.stream->Copy(
          launch.Output<std::byte>(0) + (instruction.copy().to_stack() ? row : 0),
          launch.Input<std::byte>(0) + (instruction.copy().from_stack() ? row : 0), bound.bytes));
    } else if (instruction.has_load()) {
      Load(bound, cursor);
    } else {
      TROUPE_RETURN_IF_ERROR(Communicate(bound, launch));
    }
  }
  return absl::OkStatus();
}

absl::Status BoundPlan::RunLoop(Bound& bound, Cursor cursor) {
  const proto::LoopCall& loop = bound.instruction->loop();
  int64_t& iterations = *static_cast<int64_t*>(bound.pointers[0]);
  const int64_t step = cursor.launch.step;
  const auto enter = [&](int64_t iteration) {
    cursor.iteration = iteration;
    cursor.launch.step = StepOfIteration(step, iteration);
  };
  if (loop.reverse()) {
    for (int64_t iteration = iterations - 1; iteration >= 0; --iteration) {
      enter(iteration);
      TROUPE_RETURN_IF_ERROR(RunAll(bound.body, cursor));
    }
    return absl::OkStatus();
  }
  for (iterations = 0;; ++iterations) {
    enter(iterations);
    TROUPE_RETURN_IF_ERROR(RunAll(bound.condition, cursor));
    // The only place where the host waits for the device inside a step.
    TROUPE_RETURN_IF_ERROR(cursor.launch.stream->Synchronize());
    if (!*static_cast<const bool*>(bound.pointers[1])) return absl::OkStatus();
    if (iterations == loop.max_iterations()) {
      faults_->Note(cursor.firing.step, absl::OutOfRangeError(loop.runaway()));
      return absl::OkStatus();
    }
    TROUPE_RETURN_IF_ERROR(RunAll(bound.body, cursor));
  }
}

void BoundPlan::Load(Bound& bound, const Cursor& cursor) {
  const proto::Load& load = bound.instruction->load();
  const Firing& firing = cursor.firing;
  bound.region.start[0] =
      bound.instruction->output(0).start(0) + firing.index * load.rows_per_micro_batch();
  const absl::Status status =
      setup_.read(load.input(), setup_.first_step + firing.step, bound.region, bound.pointers[0]);
  if (!status.ok()) {
    std::memset(bound.pointers[0], 0, bound.bytes);
    faults_->Note(firing.step, status);
  }
}

absl::Status BoundPlan::Communicate(Bound& bound, const Launch& launch) {
  const proto::Collective& collective = bound.instruction->collective();
  Transport& transport = setup_.rank->device_transport();
  if (!bound.messages.empty()) {
    for (size_t index = 0; index < bound.messages.size(); ++index)
      bound.messages[index].data = bound.pointers[index];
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

}  // namespace troupe
