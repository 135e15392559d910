// The kinds with no input whose elements differ.

#include "job/kinds/sources.h"

#include <algorithm>

#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/element_rules.h"

namespace troupe {
namespace {

Body Literal(const KernelSpec& spec) {
  return [op = spec.op](const Launch& launch) {
    const auto& [type, words] = op.As<ops::Literal>();
    std::ranges::copy(std::as_bytes(std::span(words)).first(type.bytes()),
                      launch.Output<std::byte>(0));
  };
}

Body Uniform(const KernelSpec& spec) {
  constexpr int64_t kDrawCost = 32;
  return [place = PlanDropoutMask(spec.outputs[0], 0, spec.op.As<ops::Uniform>().random),
          count = ElementCount(spec.outputs[0].shape)](const Launch& launch) {
    ParallelFor(count, kDrawCost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        launch.Output<float>(0)[i] = DrawUniform(place, i, *launch.counters);
    });
  };
}

}  // namespace

void AddSourceKernels(KernelTable& table) {
  AddKernel(table, ops::kLiteral, Literal, {.outputs = {kAnyDType}});
  AddKernel(table, ops::kUniform, Uniform);
}

}  // namespace troupe
