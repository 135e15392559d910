#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "api/internal/engine.h"
#include "runtime/execute/interpreter.h"

namespace troupe::api {

struct Derivative;

// A graph whose layouts are chosen, as one rank's bound instructions. Unlike a plan it has no
// actors and no fixed addresses: each run takes the graph's variables from tensors, and allocates
// the rest.
class Program {
 public:
  Program(Engine& engine, size_t buffers) : interpreter_(engine.rank(), engine.faults(), buffers) {}

  // Every rank calls it. `locations` are those of the graph's outputs.
  static absl::StatusOr<std::shared_ptr<Program>> Compile(Engine& engine,
                                                          const troupe::Graph& graph,
                                                          std::span<const Location> locations);

  // Every rank calls it. Returns the graph's outputs.
  absl::StatusOr<DataList> Run(Engine& engine, std::span<const Data* const> variables,
                               const StepSettings& settings);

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

  Interpreter interpreter_;
  BoundBlock instructions_;
  std::vector<size_t> changed_variables_;
  std::vector<Source> sources_;
  std::vector<std::pair<SpecPointer, Place>> outputs_;
  bool may_fault_ = false;  // Whether a kernel of any rank can meet a bad id or label.
};

}  // namespace troupe::api
