// Prepares instructions for the interpreter.
#pragma once

#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/device/device.h"
#include "runtime/execute/bound_instruction.h"
#include "runtime/execute/fault_watch.h"

namespace troupe {

using Instructions = google::protobuf::RepeatedPtrField<proto::Instruction>;

// For one of the plan's instructions that calls a kernel.
KernelSpec KernelSpecOf(const proto::Plan& plan, const proto::Instruction& instruction);

// Makes the kernels of `instructions`, whose buffers are those of `plan`, and tells `faults` of the
// ones that can meet bad data. The result refers to neither the instructions nor the plan. A
// refusal starts with the instruction's name, if it has one.
absl::StatusOr<BoundBlock> Bind(const Instructions& instructions, const proto::Plan& plan,
                                Device& device, FaultWatch& faults);

}  // namespace troupe
