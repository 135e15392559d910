#include "runtime/execute/interpreter.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <numeric>
#include <optional>
#include <set>
#include <utility>
#include <variant>

#include "job/optimizers/settings.h"
#include "runtime/observe/trace.h"

namespace troupe {
namespace {

void AddPeers(const BoundBlock& block, std::set<int>& peers) {
  for (const BoundInstruction& instruction : block) {
    if (const auto* loop = std::get_if<BoundLoop>(&instruction.work)) {
      AddPeers(loop->condition, peers);
      AddPeers(loop->body, peers);
    } else if (const auto* exchange = std::get_if<BoundExchange>(&instruction.work)) {
      for (const Transport::Message& message : exchange->messages) peers.insert(message.peer);
    }
  }
}

// A trace always has the collectives, and the other ops on request. A loop or a CUDA graph has no
// span of its own, because the instructions in it have theirs.
bool HasSpan(const BoundInstruction& instruction, bool times_ops) {
  const auto& work = instruction.work;
  if (std::holds_alternative<BoundCollective>(work)) return true;
  if (std::holds_alternative<BoundExchange>(work)) return true;
  return times_ops && !std::holds_alternative<BoundLoop>(work) &&
         !std::holds_alternative<BoundCudaGraph>(work);
}

}  // namespace

struct Interpreter::Frame {
  const Call& call;
  Launch launch;          // With the operands of the current instruction.
  int64_t iteration = 0;  // Of the innermost loop.
  StepCounters counters;
  bool times_ops = false;

  // The trace goes by the step's number, and not by the plan's own count.
  Firing TracedFiring() const { return {call.firing.actor, call.settings.step, call.firing.index}; }
};

int64_t StepOfIteration(int64_t step, int64_t iteration) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  return static_cast<int64_t>(static_cast<uint64_t>(step) * kOdd +
                              (static_cast<uint64_t>(iteration + 1) << 32U));
}

absl::Status Interpreter::Connect(const proto::Plan& plan, std::span<const BoundBlock> blocks) {
  std::vector<Transport::Group> groups;
  std::vector<Transport::Group> background;
  for (const proto::Group& group : plan.group())
    (group.background() ? background : groups)
        .emplace_back(group.rank().begin(), group.rank().end());
  std::set<int> peers;
  for (const BoundBlock& block : blocks) AddPeers(block, peers);
  const std::vector<int> ordered(peers.begin(), peers.end());
  Transport& transport = rank_.device_transport();
  TROUPE_ASSIGN_OR_RETURN(const auto ids, transport.Connect(groups, ordered));
  TROUPE_ASSIGN_OR_RETURN(const auto background_ids, transport.ConnectBackground(background));
  groups_.clear();
  auto next = ids.begin();
  auto next_background = background_ids.begin();
  for (const proto::Group& group : plan.group())
    groups_.push_back(group.background() ? *next_background++ : *next++);
  return absl::OkStatus();
}

absl::Status Interpreter::CaptureCudaGraphs(BoundBlock& block, int64_t firings_per_step,
                                            std::span<std::byte> workspace) {
  // The graph to replay is picked by counting firings, so each buffer of its kernels must either
  // stay where it is or move on by one slot with every firing.
  const auto follows_firings = [&](const BoundInstruction::Location& operand) {
    const BufferAddress& address = buffers_[operand.buffer];
    return address.slots == 1 || address.pieces_per_step == firings_per_step;
  };
  const auto is_capturable = [&](const BoundInstruction& instruction) {
    const auto* kernel = std::get_if<BoundKernel>(&instruction.work);
    return kernel != nullptr && !kernel->reads_faults &&
           std::ranges::all_of(instruction.operands, follows_firings);
  };
  BoundBlock all = std::exchange(block, {});
  for (auto first = all.begin(); first != all.end();) {
    const auto end = std::find_if_not(first, all.end(), is_capturable);
    if (end - first > 1) {
      BoundCudaGraph graph{.firings_per_step = firings_per_step};
      graph.kernels.assign(std::move_iterator(first), std::move_iterator(end));
      graph.reads_step = std::ranges::any_of(graph.kernels, [](const BoundInstruction& each) {
        return std::get<BoundKernel>(each.work).reads_step;
      });
      TROUPE_RETURN_IF_ERROR(Capture(graph, workspace));
      block.push_back({std::move(graph)});
      first = end;
      continue;
    }
    if (auto* loop = std::get_if<BoundLoop>(&first->work)) {
      TROUPE_RETURN_IF_ERROR(CaptureCudaGraphs(loop->condition, firings_per_step, workspace));
      TROUPE_RETURN_IF_ERROR(CaptureCudaGraphs(loop->body, firings_per_step, workspace));
    }
    block.push_back(std::move(*first++));
  }
  return absl::OkStatus();
}

absl::Status Interpreter::Capture(BoundCudaGraph& graph, std::span<std::byte> workspace) {
  // Slots that take longer than this to line up would need too many graphs. Those kernels are
  // launched one by one.
  constexpr int64_t kMostGraphs = 12;
  int64_t period = 1;
  for (const BoundInstruction& instruction : graph.kernels) {
    for (const BoundInstruction::Location& operand : instruction.operands) {
      period = std::lcm(period, buffers_[operand.buffer].slots);
      if (period > kMostGraphs) return absl::OkStatus();
    }
  }
  for (int64_t number = 0; number < period; ++number) {
    const Firing firing{.step = number / graph.firings_per_step,
                        .index = number % graph.firings_per_step};
    const auto launch_all = [&](Stream& stream) {
      return Run(graph.kernels,
                 {.stream = &stream, .workspace = workspace, .firing = firing, .captures = true});
    };
    TROUPE_ASSIGN_OR_RETURN(graph.graphs.emplace_back(), rank_.device->Record(launch_all));
  }
  return absl::OkStatus();
}

absl::Status Interpreter::Run(BoundBlock& block, const Call& call) {
  Frame frame{call,
              {.stream = call.stream,
               .workspace = call.workspace,
               .fault = faults_.fault(),
               .counters = rank_.counters()}};
  frame.counters = {call.settings.step, call.firing.index};
  if (const auto& slices = call.settings.slices) {
    frame.counters = {slices->step, slices->first_row + call.settings.step * slices->rows};
  }
  frame.times_ops = call.trace != nullptr && call.trace->TimesOps(frame.TracedFiring());
  return RunBlock(block, frame);
}

absl::Status Interpreter::RunBlock(BoundBlock& block, Frame& frame) {
  const Call& call = frame.call;
  for (BoundInstruction& instruction : block) {
    for (size_t index = 0; index < instruction.operands.size(); ++index) {
      const BoundInstruction::Location& operand = instruction.operands[index];
      instruction.pointers[index] = buffers_[operand.buffer].At(call.firing) + operand.offset;
    }
    frame.launch.inputs = std::span(instruction.pointers).first(instruction.inputs);
    frame.launch.outputs = std::span(instruction.pointers).subspan(instruction.inputs);
    std::optional<Trace::Scope> span;
    if (call.trace != nullptr && HasSpan(instruction, frame.times_ops)) {
      span.emplace(call.trace, frame.TracedFiring(), instruction.op);
    }
    TROUPE_RETURN_IF_ERROR(
        std::visit([&](auto& work) { return Execute(work, frame); }, instruction.work));
  }
  return absl::OkStatus();
}

absl::Status Interpreter::Execute(BoundKernel& kernel, Frame& frame) {
  const Call& call = frame.call;
  if (kernel.reads_faults) TROUPE_RETURN_IF_ERROR(faults_.Collect(call.firing.step, *call.stream));
  if (kernel.reads_step && !call.captures) {
    TROUPE_RETURN_IF_ERROR(rank_.SetCounters(frame.counters, *call.stream));
  }
  frame.launch.workspace =
      kernel.workspace_bytes > 0
          ? std::span(buffers_[kernel.workspace].first_slot, kernel.workspace_bytes)
          : call.workspace;
  return kernel.kernel->Run(frame.launch);
}

absl::Status Interpreter::Execute(BoundStopFlag& /*flag*/, Frame& frame) {
  const Call& call = frame.call;
  const bool stop = call.wants_stop != nullptr && (*call.wants_stop)();
  return faults_.WriteStop(stop, frame.launch.outputs[0], *call.stream);
}

absl::Status Interpreter::Execute(BoundSettings& settings, Frame& frame) {
  const StepSettings& given = frame.call.settings;
  if (given.optimizer == nullptr || given.optimizer->rows() != settings.rows) {
    return absl::FailedPreconditionError("a plan that trains needs the settings of its job");
  }
  given.optimizer->Write(given.step,
                         std::span(frame.launch.Output<ops::UpdateSettings>(0), settings.rows));
  return absl::OkStatus();
}

absl::Status Interpreter::Execute(BoundCopy& copy, Frame& frame) {
  const Launch& launch = frame.launch;
  const int64_t row = frame.iteration * copy.bytes;
  return launch.stream->Copy(launch.Output<std::byte>(0) + (copy.to_stack ? row : 0),
                             launch.Input<std::byte>(0) + (copy.from_stack ? row : 0), copy.bytes);
}

absl::Status Interpreter::Execute(BoundLoad& load, Frame& frame) {
  const Call& call = frame.call;
  void* const rows = frame.launch.outputs[0];
  load.region.start[0] = load.first_row + call.firing.index * load.rows_per_micro_batch;
  const absl::Status status = (*call.feed)(load.input, call.settings.step, load.region, rows);
  // Other ranks would wait for this one in their collectives, so the step goes on with zeros, and
  // the fault keeps it from updating anything.
  if (!status.ok()) {
    std::memset(rows, 0, load.bytes);
    faults_.Note(call.firing.step, status);
  }
  return absl::OkStatus();
}

absl::Status Interpreter::Execute(BoundCollective& collective, Frame& frame) {
  Transport& transport = rank_.device_transport();
  const Transport::GroupId group = groups_[collective.group];
  const void* input = frame.launch.inputs[0];
  void* output = frame.launch.outputs[0];
  Stream& stream = *frame.call.stream;
  const std::vector<int64_t>& counts = collective.counts;
  switch (collective.kind) {
    case proto::Collective::ALL_REDUCE:
      return transport.AllReduce(group, input, output, counts[0], collective.dtype, stream);
    case proto::Collective::REDUCE_SCATTER:
      return transport.ReduceScatter(group, input, output, counts, collective.dtype, stream);
    default:
      return transport.AllGather(group, input, output, counts, collective.dtype, stream);
  }
}

absl::Status Interpreter::Execute(BoundExchange& exchange, Frame& frame) {
  const Launch& launch = frame.launch;
  const std::span<Transport::Message> messages = exchange.messages;
  const auto sends = messages.first(launch.inputs.size());
  const auto receives = messages.subspan(launch.inputs.size());
  for (size_t index = 0; index < sends.size(); ++index) sends[index].data = launch.inputs[index];
  for (size_t index = 0; index < receives.size(); ++index) {
    receives[index].data = launch.outputs[index];
  }
  return rank_.device_transport().Exchange(sends, receives, *launch.stream);
}

absl::Status Interpreter::Execute(BoundLoop& loop, Frame& frame) {
  int64_t& iterations = *frame.launch.Output<int64_t>(0);
  const bool* const goes_on = frame.launch.Output<bool>(1);
  Frame inner = frame;
  const auto enter = [&](int64_t iteration) {
    inner.iteration = iteration;
    inner.counters.step = StepOfIteration(frame.counters.step, iteration);
  };
  if (loop.reverse) {
    for (int64_t iteration = iterations - 1; iteration >= 0; --iteration) {
      enter(iteration);
      TROUPE_RETURN_IF_ERROR(RunBlock(loop.body, inner));
    }
    return absl::OkStatus();
  }
  for (iterations = 0;; ++iterations) {
    enter(iterations);
    TROUPE_RETURN_IF_ERROR(RunBlock(loop.condition, inner));
    // This is the only place where the host waits for the device inside a step.
    TROUPE_RETURN_IF_ERROR(frame.call.stream->Synchronize());
    if (!*goes_on) return absl::OkStatus();
    if (iterations == loop.max_iterations) {
      faults_.Note(frame.call.firing.step, absl::OutOfRangeError(loop.runaway));
      return absl::OkStatus();
    }
    TROUPE_RETURN_IF_ERROR(RunBlock(loop.body, inner));
  }
}

absl::Status Interpreter::Execute(BoundCudaGraph& graph, Frame& frame) {
  if (graph.graphs.empty() || frame.times_ops) return RunBlock(graph.kernels, frame);
  if (graph.reads_step)
    TROUPE_RETURN_IF_ERROR(rank_.SetCounters(frame.counters, *frame.call.stream));
  const Firing& firing = frame.call.firing;
  const int64_t number =
      firing.step * graph.firings_per_step + firing.index % graph.firings_per_step;
  return graph.graphs[number % graph.graphs.size()]->Run(frame.launch);
}

}  // namespace troupe
