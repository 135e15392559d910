#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "api/internal/recorder.h"
#include "job/optimizers/settings.h"
#include "runtime/session/session.h"

namespace troupe::api {

// A recorded job as one of a session's plans, whose state is the memory of the tensors that the job
// captured.
class CompiledGraph {
 public:
  // Every rank calls it. `inputs` are the specs that the job was recorded for. The session runs on
  // the engine, and both outlive the result.
  static absl::StatusOr<std::unique_ptr<CompiledGraph>> Create(
      Recording recording, const std::vector<SpecPointer>& inputs, const GraphOptions& options,
      Engine& engine, Session& session);
  ~CompiledGraph();

  Session& session() const { return session_; }
  PlanId id() const { return *id_; }
  const Recording& recording() const { return recording_; }
  bool Takes(const std::vector<SpecPointer>& inputs) const;
  // False once the variables or the optimiser's state are no longer those of the plan.
  bool IsCurrent() const;

  const StateDict& changed_variables() const { return changed_variables_; }
  // Grows whenever any of the plan's state is changed in place.
  int64_t StateVersion() const;
  // Tells the tensors that the session has given them all new values.
  void NoteRestored() const;

  struct Result {
    Tensors outputs;
    std::optional<double> gradient_norm;
  };
  // Every rank calls it.
  absl::StatusOr<Result> Run(const Tensors& inputs, int64_t step);

 private:
  // A tensor whose memory is part of the plan's state.
  struct Borrowed {
    Tensor tensor;
    Data data;
    bool requires_grad = false;
    bool changes = false;
  };
  // The rows of an input that this rank's plan can ask for.
  struct FedInput {
    SpecPointer written;
    SpecPointer held;
    Region region;
    const std::byte* elements = nullptr;  // During a run.
  };

  CompiledGraph(Engine& engine, Session& session) : engine_(engine), session_(session) {}

  absl::Status Compile();
  absl::Status RefreshSettings();
  absl::Status Borrow(const Tensor& tensor, const SpecPointer& spec,
                      const proto::StoredTensor& stored, bool changes,
                      std::vector<std::byte*>& addresses);
  absl::StatusOr<std::vector<std::byte*>> PlaceState(const troupe::Graph& graph,
                                                     const proto::Plan& plan);
  void Read(int input, const Region& region, std::byte* out) const;
  absl::StatusOr<Tensors> Outputs(const Metrics& metrics) const;

  Engine& engine_;
  Session& session_;
  std::optional<PlanId> id_;
  Recording recording_;
  std::optional<Optimizer> optimizer_;
  std::optional<OptimizerSettings> settings_;
  int64_t optimizer_revision_ = 0;  // That those are from.
  std::vector<FedInput> inputs_;
  std::vector<Borrowed> borrowed_;
  StateDict changed_variables_;  // By a step.
  DataList outputs_;             // In the plan's order.
  bool has_run_ = false;
};

}  // namespace troupe::api
