// A plan's instructions in the form that the interpreter runs. Whatever can be worked out once has
// been, so running one allocates nothing and looks nothing up by name.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "comm/transport.h"
#include "job/plan/plan.pb.h"
#include "runtime/device/kernel.h"

namespace troupe {

struct BoundInstruction;
using BoundBlock = std::vector<BoundInstruction>;

struct BoundKernel {
  std::unique_ptr<Kernel> kernel;
  // The buffer that is its own workspace. With a size of 0 it uses the shared one.
  int workspace = 0;
  int64_t workspace_bytes = 0;
  // It reads the rank's fault for the step's summary, so the host's faults must be merged in first.
  bool reads_faults = false;
  bool reads_step = false;
};

// Writes whether this rank wants the run to stop.
struct BoundStopFlag {};

// Writes the optimisers' settings for the step, in host memory.
struct BoundSettings {
  int64_t rows = 0;
};

struct BoundCopy {
  int64_t bytes = 0;
  // That side is row 0 of a stack, and the copy uses the row of the loop's iteration.
  bool from_stack = false;
  bool to_stack = false;
};

struct BoundLoad {
  int input = 0;
  Region region;
  int64_t first_row = 0;  // Of the first micro-batch.
  int64_t rows_per_micro_batch = 0;
  int64_t bytes = 0;
};

// An all-reduce, a reduce-scatter or an all-gather.
struct BoundCollective {
  proto::Collective::Kind kind = proto::Collective::ALL_REDUCE;
  int group = 0;
  DType dtype = DType::kF32;
  std::vector<int64_t> counts;
};

// Point-to-point messages: a send for each input, then a receive for each output.
struct BoundExchange {
  std::vector<Transport::Message> messages;
};

// Its operands are the count of iterations and the condition's result, both in host memory.
struct BoundLoop {
  BoundBlock condition;
  BoundBlock body;
  bool reverse = false;
  int64_t max_iterations = 0;
  std::string runaway;  // The error for passing that limit.
};

// Consecutive kernels that start as one CUDA graph. A graph has fixed addresses, but a buffer with
// several slots moves from one firing to the next, so there is a graph for each firing until the
// slots line up as they did at first.
struct BoundCudaGraph {
  BoundBlock kernels;
  std::vector<std::unique_ptr<Kernel>> graphs;
  int64_t firings_per_step = 1;
  bool reads_step = false;  // Some kernel of it does.
};

struct BoundInstruction {
  struct Location {
    int buffer = 0;
    int64_t offset = 0;
  };

  std::variant<BoundKernel, BoundStopFlag, BoundSettings, BoundCopy, BoundLoad, BoundCollective,
               BoundExchange, BoundLoop, BoundCudaGraph>
      work;
  std::vector<Location> operands;  // The inputs, then the outputs.
  std::vector<void*> pointers;     // Their addresses in the current run.
  size_t inputs = 0;
  int op = 0;  // Its number within its actor, as the trace counts them.
};

}  // namespace troupe
