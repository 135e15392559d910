#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/status.h"
#include "job/graph/graph.h"
#include "job/job.pb.h"
#include "job/ops/builder.h"
#include "job/passes/import_layouts.h"
#include "job/passes/named_sizes.h"

namespace troupe {

// The named tensors of a job or of a loop's block, and the ops that add to them.
class Scope {
 public:
  struct Settings {
    const PlacementTable* placements = nullptr;
    bool training = false;
    uint64_t seed = 0;
    const NamedSizes* sizes = nullptr;
  };

  // What a name stands for. A layout that it wants is applied at its first use, so that a tie's
  // copy on another pipeline stage exists no earlier than it must.
  struct Tensor {
    ValueId value = kNoValue;
    int origin = 0;
    std::optional<Layout> wanted;
  };

  Scope(Graph& graph, const Settings& settings) : graph_(graph), settings_(settings) {}

  int AddOrigin(const std::string& where, std::string_view what, const std::string& name);
  int AddOrigin(const std::string& where, const proto::Op& op);
  absl::Status At(int origin, const absl::Status& status) const;

  absl::Status Define(const std::string& name, Tensor tensor);
  absl::StatusOr<ValueId> Use(const std::string& name);
  absl::Status ImportOp(const proto::Op& op, int origin);

 private:
  absl::Status Undefined(const std::string& name) const;
  absl::StatusOr<const Placement*> PlacementOf(const proto::Op& op, const ValueIds& inputs) const;
  ValueId AddParameter(int index, const std::string& name, const TensorType& type);
  absl::StatusOr<ValueIds> ImportLoop(const proto::Op& op, ValueIds inputs, Builder& builder);
  absl::StatusOr<Graph> ImportBlock(const proto::Block& block, std::string_view role, int states,
                                    ValueIds& loop_inputs, const Builder::Context& loop);

  Graph& graph_;
  const Settings settings_;
  std::unordered_map<std::string, Tensor> tensors_;

  // In a block: the scope around it, and the loop node's placement and inputs.
  Scope* outer_ = nullptr;
  const Placement* loop_placement_ = nullptr;
  ValueIds* loop_inputs_ = nullptr;
  std::string prefix_;
};

}  // namespace troupe
