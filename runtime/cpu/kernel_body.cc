#include "runtime/cpu/kernel_body.h"

#include <utility>

namespace troupe {

std::unique_ptr<Kernel> KernelFromBody(Body body) {
  return KernelFrom([body = std::move(body)](const Launch& launch) {
    body(launch);
    return absl::OkStatus();
  });
}

void AddKernel(KernelTable& table, OpKind kind, Body (*prepare)(const KernelSpec&),
               const OperandTypes& types) {
  table.Add(kind, types, [prepare](const KernelSpec& spec) -> KernelOrError {
    return KernelFromBody(prepare(spec));
  });
}

Body Zeros(const Operand& result) {
  return [bytes = ElementCount(result.shape) * SizeOf(result.dtype)](const Launch& launch) {
    std::fill_n(launch.Output<std::byte>(0), bytes, std::byte{0});
  };
}

bool Addend::Load(const Launch& launch) const {
  if (!input_) return accumulates_ && launch.counters->micro_batch > 0;
  const auto* addend = launch.Input<std::byte>(input_);
  if (addend != launch.outputs[0]) std::copy_n(addend, bytes_, launch.Output<std::byte>(0));
  return true;
}

}  // namespace troupe
