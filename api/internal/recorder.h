#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "api/graph.h"
#include "api/internal/context.h"
#include "api/internal/op.h"
#include "api/internal/state.h"
#include "job/format/job_file.h"

namespace troupe::api {

// What a build leaves.
struct Recording {
  JobFile file;
  std::vector<Site> sites;  // One at least. They share an engine.
  StateDict variables;      // As the job lists them.
  std::vector<std::string> outputs;
  FormPointer loss;  // In a training graph, where it is the first output.
};

// One run of a graph's `build`, during which this thread's ops are written into a job. It only
// reads the tensors that it captures, so a failed build leaves no trace, and builds may share them.
class Recorder : public std::enable_shared_from_this<Recorder> {
 public:
  static absl::StatusOr<Recording> Build(const GraphOptions& options,
                                         const std::vector<FormPointer>& inputs,
                                         const std::function<Tensors(const Tensors&)>& build);

  explicit Recorder(const GraphOptions& options) : options_(options) {}

  absl::StatusOr<Tensor> Record(const Op& op, const Site& site);
  // Of all tensors in the model that `module` is part of.
  void LearnNames(const std::shared_ptr<ModuleState>& module);
  // Ends a run of recomputed ops.
  void KeepLastOp();

 private:
  struct Known {
    Tensor tensor;  // Held, so that no other can take its address.
    std::vector<std::string> names;
    std::string variable;  // Once an op reads it.
  };

  absl::StatusOr<Tensor> AddInput(size_t index, const FormPointer& form);
  absl::Status AddOutputs(const Tensors& outputs);
  void AddSettings();
  absl::StatusOr<std::string> NameOf(const Tensor& tensor);
  absl::Status Capture(Known& known);
  template <typename Message>
  absl::Status Place(const Site& site, const std::vector<Sbp>& sbp, Message& message);
  Tensor NewLazy(FormPointer form, std::string name);

  const GraphOptions& options_;
  Recording recording_;
  proto::Job& job_ = recording_.file.job;
  UniqueNames names_;
  std::unordered_map<const TensorState*, Known> known_;
  std::unordered_map<const ModuleState*, std::weak_ptr<ModuleState>> models_;
};

}  // namespace troupe::api
