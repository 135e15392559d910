#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "api/internal/recorder.h"
#include "runtime/executor.h"

namespace troupe::api {

// A recorded job as this rank's plan, bound to the memory of the tensors that it captured.
class CompiledGraph {
 public:
  // Every rank calls it. `inputs` are the forms that the job was recorded for.
  static absl::StatusOr<std::unique_ptr<CompiledGraph>> Create(
      Recording recording, const std::vector<FormPointer>& inputs, const GraphOptions& options);

  const Recording& recording() const { return recording_; }
  bool Takes(const std::vector<FormPointer>& inputs) const;
  // False once a variable, a moment or the optimiser's settings are no longer those of the plan.
  bool IsCurrent() const;

  // Every rank calls it.
  absl::StatusOr<Tensors> Run(const Tensors& inputs, int64_t step);

 private:
  struct Lent {
    Tensor tensor;
    Data data;
    bool requires_grad = false;
    bool changes = false;
  };
  // The rows of an input that this rank's plan can ask for.
  struct Feed {
    FormPointer written;
    FormPointer held;
    Region region;
    const std::byte* elements = nullptr;  // During a run.
  };

  absl::Status Compile();
  absl::Status Lend(const Tensor& tensor, const FormPointer& form,
                    const proto::StoredTensor& stored, bool changes,
                    std::vector<std::byte*>& addresses);
  absl::Status Bind(const troupe::Graph& graph);
  void Read(int input, const Region& region, std::byte* out) const;
  absl::StatusOr<Tensors> Outputs() const;

  Recording recording_;
  std::optional<Optimizer> optimizer_;
  int64_t optimizer_revision_ = 0;
  std::shared_ptr<Engine> engine_;
  std::vector<Feed> feeds_;
  std::vector<Lent> lent_;
  DataList outputs_;  // In the plan's order.
  proto::Plan plan_;
  Arena arena_;
  int64_t next_step_ = 0;
  std::unique_ptr<Executor> executor_;  // Last, so that its threads stop first.
};

}  // namespace troupe::api
