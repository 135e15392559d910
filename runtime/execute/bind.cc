#include "runtime/execute/bind.h"

#include <utility>
#include <vector>

#include "job/kinds/step.h"
#include "job/kinds/training.h"
#include "job/ops/registry.h"
#include "job/plan/plan.h"

namespace troupe {
namespace {

std::vector<Operand> OperandsOf(const proto::Plan& plan,
                                const google::protobuf::RepeatedPtrField<proto::Operand>& planned) {
  std::vector<Operand> operands;
  operands.reserve(planned.size());
  for (const proto::Operand& operand : planned) {
    const proto::Part& part = PartOf(plan, operand);
    Region region = RegionOf(part);
    operands.push_back({static_cast<DType>(part.dtype()),
                        std::move(region.shape),
                        std::move(region.start),
                        {part.logical_shape().begin(), part.logical_shape().end()}});
  }
  return operands;
}

BoundExchange BindExchange(const proto::Plan& plan, const proto::Instruction& instruction) {
  const proto::Collective& collective = instruction.collective();
  BoundExchange exchange;
  for (int index = 0; index < collective.send_to_size(); ++index) {
    exchange.messages.push_back(
        {collective.send_to(index), nullptr, BytesOf(plan, instruction.input(index))});
  }
  for (int index = 0; index < collective.receive_from_size(); ++index) {
    exchange.messages.push_back(
        {collective.receive_from(index), nullptr, BytesOf(plan, instruction.output(index))});
  }
  return exchange;
}

class Binder {
 public:
  Binder(const proto::Plan& plan, Device& device, FaultWatch& faults)
      : plan_(plan), device_(device), faults_(faults) {}

  absl::StatusOr<BoundBlock> BindBlock(const Instructions& instructions) {
    BoundBlock block(instructions.size());
    for (int index = 0; index < instructions.size(); ++index) {
      const proto::Instruction& instruction = instructions[index];
      BoundInstruction& bound = block[index];
      const absl::Status status =
          instruction.has_loop() ? BindLoop(instruction.loop(), bound) : BindOp(instruction, bound);
      if (!status.ok()) {
        return instruction.name().empty() ? status : Annotate(status, instruction.name());
      }
      bound.pointers.resize(bound.operands.size());
    }
    return block;
  }

 private:
  static void AddOperand(const proto::Operand& operand, BoundInstruction& bound) {
    bound.operands.push_back({operand.buffer(), operand.offset()});
  }

  absl::Status BindLoop(const proto::LoopCall& call, BoundInstruction& bound) {
    AddOperand(call.iterations(), bound);
    AddOperand(call.more(), bound);
    BoundLoop loop{.reverse = call.reverse(),
                   .max_iterations = call.max_iterations(),
                   .runaway = call.runaway()};
    TROUPE_ASSIGN_OR_RETURN(loop.condition, BindBlock(call.condition()));
    TROUPE_ASSIGN_OR_RETURN(loop.body, BindBlock(call.body()));
    bound.work = std::move(loop);
    return absl::OkStatus();
  }

  absl::Status BindOp(const proto::Instruction& instruction, BoundInstruction& bound) {
    bound.op = ops_++;
    bound.inputs = instruction.input_size();
    bound.operands.reserve(instruction.input_size() + instruction.output_size());
    for (const proto::Operand& input : instruction.input()) AddOperand(input, bound);
    for (const proto::Operand& output : instruction.output()) AddOperand(output, bound);
    if (instruction.has_kernel()) return BindKernel(instruction, bound);

    const proto::Collective& collective = instruction.collective();
    if (instruction.has_copy()) {
      bound.work = BoundCopy{BytesOf(plan_, instruction.output(0)), instruction.copy().from_stack(),
                             instruction.copy().to_stack()};
    } else if (instruction.has_load()) {
      const proto::Part& rows = PartOf(plan_, instruction.output(0));
      bound.work = BoundLoad{instruction.load().input(), RegionOf(rows), rows.start(0),
                             instruction.load().rows_per_micro_batch(),
                             BytesOf(plan_, instruction.output(0))};
    } else if (collective.kind() == proto::Collective::ALL_TO_ALL ||
               collective.kind() == proto::Collective::SEND_RECEIVE) {
      bound.work = BindExchange(plan_, instruction);
    } else {
      bound.work = BoundCollective{collective.kind(),
                                   collective.group(),
                                   static_cast<DType>(PartOf(plan_, instruction.input(0)).dtype()),
                                   {collective.count().begin(), collective.count().end()}};
    }
    return absl::OkStatus();
  }

  absl::Status BindKernel(const proto::Instruction& instruction, BoundInstruction& bound) {
    const proto::KernelCall& call = instruction.kernel();
    KernelSpec spec = KernelSpecOf(plan_, instruction);
    if (spec.op.Is(ops::kReadStop)) {
      bound.work = BoundStopFlag();
      return absl::OkStatus();
    }
    if (spec.op.Is(ops::kReadSettings)) {
      bound.work = BoundSettings{spec.op.As<ops::ReadSettings>().rows};
      return absl::OkStatus();
    }
    BoundKernel kernel{.workspace = call.workspace(),
                       .workspace_bytes = spec.workspace_bytes.value_or(0),
                       .reads_faults = spec.op.Is(ops::kReadFault)};
    if (!call.fault().empty()) spec.id = faults_.AddKernel(call.fault());
    kernel.reads_step = ReadsStep(spec.op);
    TROUPE_ASSIGN_OR_RETURN(kernel.kernel, device_.NewKernel(spec));
    bound.work = std::move(kernel);
    return absl::OkStatus();
  }

  const proto::Plan& plan_;
  Device& device_;
  FaultWatch& faults_;
  int ops_ = 0;
};

}  // namespace

KernelSpec KernelSpecOf(const proto::Plan& plan, const proto::Instruction& instruction) {
  KernelSpec spec{ReadOp(instruction.kernel()), OperandsOf(plan, instruction.input()),
                  OperandsOf(plan, instruction.output())};
  if (const int64_t bytes = OwnWorkspaceBytes(plan, instruction.kernel()); bytes > 0) {
    spec.workspace_bytes = bytes;
  }
  return spec;
}

absl::StatusOr<BoundBlock> Bind(const Instructions& instructions, const proto::Plan& plan,
                                Device& device, FaultWatch& faults) {
  return Binder(plan, device, faults).BindBlock(instructions);
}

}  // namespace troupe
