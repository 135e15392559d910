#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "api/control_flow.h"
#include "api/graph.h"
#include "api/internal/context.h"
#include "api/internal/op.h"
#include "api/internal/state.h"
#include "job/format/job_file.h"

namespace troupe::api {

// What a build leaves.
struct Recording {
  JobFile file;
  std::vector<Location> locations;  // One at least. They share an engine.
  StateDict variables;              // As the job lists them.
  std::vector<std::string> outputs;
  SpecPointer loss;  // In a training graph, where it is the first output.
};

// One run of a graph's `build`, during which this thread's ops are written into a job. It only
// reads the tensors that it captures, so a failed build leaves no trace, and builds may share them.
class Recorder : public std::enable_shared_from_this<Recorder> {
 public:
  static absl::StatusOr<Recording> Build(const GraphOptions& options,
                                         const std::vector<SpecPointer>& inputs,
                                         const std::function<Tensors(const Tensors&)>& build);

  explicit Recorder(const GraphOptions& options);

  absl::StatusOr<Tensor> Record(const Op& op, const Location& location);
  // Calls each function once, with lazy tensors for the state, which is all on `location`.
  absl::StatusOr<Tensors> RecordLoop(const LoopCondition& condition, const LoopBody& body,
                                     const Tensors& state, int64_t max_iterations,
                                     const Location& location);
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

  // The job's own list of ops, or that of a loop's block while it is recorded.
  struct Block {
    int id = 0;
    google::protobuf::RepeatedPtrField<proto::Op>* ops = nullptr;
    OpNames names;
    bool reads_trained = false;  // It reads a tensor from outside that requires a gradient.
  };

  absl::Status RecordBlock(const OpNames& names, const Tensors& state, const LoopBody& function,
                           proto::Block& written, bool& reads_trained);
  absl::StatusOr<Tensor> RequireGradient(Tensor result, const Location& location);
  absl::StatusOr<Tensor> AddInput(size_t index, const SpecPointer& spec);
  absl::Status AddOutputs(const Tensors& outputs);
  void AddSettings();
  absl::StatusOr<std::string> NameOf(const Tensor& tensor);
  absl::StatusOr<std::string> JobNameOf(const Tensor& tensor);
  absl::Status Capture(Known& known);
  template <typename Message>
  absl::Status Place(const Location& location, const Sbps& sbp, Message& message);
  Tensor NewLazy(SpecPointer spec, std::string name);

  const GraphOptions& options_;
  Recording recording_;
  proto::Job& job_ = recording_.file.job;
  std::deque<Block> blocks_;  // Those that are open, from the job's inwards.
  int loop_blocks_ = 0;       // That have been opened so far.
  std::unordered_map<const TensorState*, Known> known_;
  std::unordered_map<const ModuleState*, std::weak_ptr<ModuleState>> models_;
};

}  // namespace troupe::api
