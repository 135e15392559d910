#include "job/report/memory_advice.h"

#include "absl/strings/str_cat.h"
#include "base/byte_size.h"

namespace troupe {

std::string MemoryAdvice(const proto::Memory& memory) {
  const int64_t model =
      memory.variable_bytes() + memory.optimizer_bytes() + memory.gradient_bytes();
  return absl::StrCat("It holds ", FormatBytes(memory.variable_bytes()), " of variables, ",
                      FormatBytes(memory.optimizer_bytes()), " of optimiser state, ",
                      FormatBytes(memory.gradient_bytes()), " of gradients and ",
                      FormatBytes(memory.activation_bytes()), " of activations. Try ",
                      memory.activation_bytes() > model
                          ? "more --micro_batches, --recompute, a smaller batch"
                          : "--zero=3, tensor or pipeline parallelism on more devices",
                      ", or --layout=auto with --memory_limit");
}

}  // namespace troupe
