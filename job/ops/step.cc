// The ops around a model that make a step of it: its sources, its communication, its update and its
// results. Passes emit them; a job cannot name them.

#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {

std::vector<OpDefinition> StepOps() {
  constexpr auto kInPlace = OpDefinition::Storage::kInPlace;
  return {
      {.name = "input"},
      {.name = "variable"},
      {.name = "optimizer_state"},

      // Its blocks are graphs, so the passes handle it themselves.
      {.name = "while_loop"},
      {.name = "parameter"},
      // Copies a value that is the same in every micro-batch to the step.
      {.name = "keep",
       .sharding = [](const Graph& graph,
                      const Node& node) { return ShardingRule{ElementwiseFactors(graph, node)}; }},

      {.name = "accumulate",
       .sharding =
           [](const Graph& graph, const Node& node) {
             return ShardingRule{ElementwiseFactors(graph, node), {{0}}};
           }},
      {.name = "reshard", .widths = "s>s"},
      // A reshard of the first input into the memory of the second.
      {.name = "reshard_into", .storage = kInPlace},
      // Reshards its inputs with one all-reduce.
      {.name = "bucket"},

      {.name = "read_fault"},
      // 1 if this rank has been asked to stop. The host copies it in.
      {.name = "read_stop"},
      {.name = "squared_norm"},
      {.name = "update_factors"},
      // A weight's BF16 copy, which is in the plan's opening and which the update keeps current.
      {.name = "narrow_copy"},
      {.name = "sgd_update", .storage = kInPlace},
      {.name = "adamw_update", .storage = kInPlace},

      {.name = "output"},
      {.name = "report"},
  };
}

}  // namespace troupe
