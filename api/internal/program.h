#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "api/internal/engine.h"

namespace troupe::api {

struct Derivative;

// A graph whose layouts are chosen, as one rank's prepared kernels and collectives. Unlike a plan
// it has no addresses: each run takes the graph's variables from tensors, and allocates the rest.
class Program {
 public:
  // Every rank calls it. `sites` are those of the graph's outputs.
  static absl::StatusOr<std::shared_ptr<Program>> Compile(Engine& engine,
                                                          const troupe::Graph& graph,
                                                          std::span<const Site> sites);

  // Every rank calls it. Returns the graph's outputs. Random numbers and updates depend on the
  // step.
  absl::StatusOr<DataList> Run(Engine& engine, std::span<const Data* const> variables,
                               int64_t step_number);

  size_t variable_count() const { return variable_count_; }

  // Of an op whose result has a gradient.
  std::shared_ptr<const Derivative> derivative;

 private:
  // Where a buffer comes from: a variable, or else a new allocation.
  struct Source {
    int variable = -1;
    int64_t bytes = 0;
  };
  struct Place {
    int buffer = -1;  // None for an output that this rank does not hold.
    int64_t offset = 0;
  };
  struct Step {
    std::vector<Place> operands;  // The inputs, then the outputs.
    std::vector<void*> pointers;  // The same, in the current run.
    size_t inputs = 0;
    std::unique_ptr<Kernel> kernel;
    int workspace = -1;             // The buffer, if the kernel has its own.
    proto::Instruction collective;  // Without a kernel.
  };

  absl::Status Bind(Engine& engine, const proto::Instruction& instruction, Step& step);
  absl::Status Connect(Engine& engine, const proto::Plan& plan);
  absl::Status Communicate(Engine& engine, const Step& step) const;
  absl::Status CollectFault(Engine& engine, Fault* fault) const;

  size_t variable_count_ = 0;
  std::vector<size_t> changed_variables_;
  std::vector<Source> sources_;
  std::vector<Step> steps_;
  std::vector<std::pair<FormPointer, Place>> outputs_;
  std::vector<Transport::GroupId> groups_;
  // Whether a kernel of any rank can meet a bad id or label, and what this rank's kernels take.
  bool may_fault_ = false;
  std::vector<std::string> accepted_;
};

}  // namespace troupe::api
