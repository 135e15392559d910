// Deterministic reductions of any size. Terms come from a Source: plain data with a type Value and
// a device function `Value operator()(int64_t output, int64_t term)`.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/cuda/team.cuh"
#include "runtime/kernels/gpu_parts.h"

namespace troupe::cuda {

// The Source for the columns of a dense [terms, outputs] matrix.
template <typename T>
struct Columns {
  using Value = T;
  const T* data;
  int64_t outputs;

  __device__ T operator()(int64_t output, int64_t term) const {
    return data[term * outputs + output];
  }
};

// Task t reduces part t / outputs of the terms of output t % outputs, and writes results[t].
template <typename Combine, typename Source, typename Value = typename Source::Value>
__global__ void ReduceParts(Teams teams, Source source, int64_t outputs, int64_t terms,
                            int64_t part_terms, Value* results) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t output = team.task % outputs;
    const int64_t first = team.task / outputs * part_terms;
    Value value = Combine::template kIdentity<Value>;
    team.ForEach(std::min(part_terms, terms - first),
                 [&](int64_t i) { value = Combine()(value, source(output, first + i)); });
    value = CombineThreads<Combine>(value, team.mask);
    if (team.leads()) results[team.task] = value;
  });
}

// The results of the parts take at most 4 MiB of workspace.
template <typename Combine, typename Source>
class Reducer {
 public:
  using Value = typename Source::Value;

  Reducer(int64_t outputs, int64_t terms, Adjacent adjacent)
      : outputs_(outputs),
        terms_(terms),
        parts_(ReductionParts(outputs, terms, adjacent)),
        teams_(adjacent == Adjacent::kTerms
                   ? Teams::ForRows(outputs * parts_, DivideRoundingUp(terms, parts_))
                   : Teams::ForColumns(outputs, terms).WithTasks(outputs * parts_)) {}

  absl::Status Run(Stream& stream, std::span<std::byte> workspace, const Source& source,
                   Value* results) const {
    const int64_t part_terms = DivideRoundingUp(terms_, parts_);
    if (parts_ == 1) {
      return reduce_.Start(stream, teams_.blocks(), teams_, source, outputs_, terms_, part_terms,
                           results);
    }
    TROUPE_ASSIGN_OR_RETURN(void* scratch,
                            TakeScratch(workspace, outputs_ * parts_ * sizeof(Value)));
    auto* partial = static_cast<Value*>(scratch);
    TROUPE_RETURN_IF_ERROR(reduce_.Start(stream, teams_.blocks(), teams_, source, outputs_, terms_,
                                         part_terms, partial));
    const Teams teams = Teams::ForColumns(outputs_, parts_);
    return finish_.Start(stream, teams.blocks(), teams, {partial, outputs_}, outputs_, parts_,
                         parts_, results);
  }

 private:
  template <typename Terms>
  using Function = GpuFunction<Teams, Terms, int64_t, int64_t, int64_t, Value*>;

  int64_t outputs_;
  int64_t terms_;
  int64_t parts_;
  Teams teams_;
  Function<Source> reduce_{ReduceParts<Combine, Source>};
  Function<Columns<Value>> finish_{ReduceParts<Combine, Columns<Value>>};
};

}  // namespace troupe::cuda
