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

}  // namespace troupe
