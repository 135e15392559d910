#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "api/optimizer.h"
#include "api/state_dict.h"
#include "api/tensor.h"
#include "job/job.pb.h"

namespace troupe::api {

// An input as `troupe run` reads it. A call of the graph takes only the name from here.
struct Input {
  std::string name;
  Shape shape;
  TensorOptions options;
  std::string file;
  std::string evaluation_file;
  std::string format;  // More of the job's text, as in "tokens { format: BYTES next: true }".
};

struct GraphOptions {
  std::string name = "graph";
  // With one, the first output is the loss and each call is a training step. Without, dropout is
  // off and batch norm is frozen, whatever the modules' mode.
  std::optional<Optimizer> optimizer;
  int64_t micro_batches = 1;
  int zero = 0;
  proto::Train::Precision precision = proto::Train::F32;

  // The rest is for `troupe run`, and means what the job's fields do.
  std::vector<Input> inputs;
  int64_t steps = 0;
  bool shuffle = false;
  int64_t evaluate_every = 0;
  double held_out_fraction = 0;

  // An update whose gradients are not finite is skipped, with a notice. A call fails if it makes
  // this many in a row. 0: none does.
  int most_skipped_steps = 0;
  // Gets the notices, on rank 0: of skipped updates, resuming and slow paths. Unset: they are
  // printed to the standard error stream.
  std::function<void(const std::string& notice)> notify;
};

// As the flags of `troupe run` that start with --checkpoint.
struct CheckpointOptions {
  std::string dir;
  int64_t every = 0;  // Steps between checkpoints. 0: only Graph::checkpoint writes one.
  int keep = 3;
};

struct TraceOptions {
  std::string path;
  bool ops = false;  // Times each op, as --trace_ops does.
};

// Records `build` as a job and runs that job's plan. Tensors that `build` reads from outside become
// the job's variables, and keep their memory. One thread at a time uses a graph.
class Graph {
 public:
  // `build` takes a Tensor for each input, and returns a Tensor or Tensors. It runs at the first
  // call, and again for inputs of other shapes or layouts, or when a variable has been placed anew.
  template <typename Function>
  Graph(GraphOptions options, Function build)
      : Graph(std::move(options), CountInputs<Function>(),
              Spread(std::move(build), std::make_index_sequence<CountInputs<Function>()>())) {}
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  // No gradient flows through a call.
  absl::StatusOr<Tensors> run(const Tensors& inputs);
  // The first output of `run`.
  template <typename... Inputs>
  Tensor operator()(const Inputs&... inputs) {
    return First(run({inputs...}));
  }

  // Of all gradients together and before clipping, in the last training call that succeeded.
  std::optional<double> gradient_norm() const;

  // Starts keeping checkpoints in a folder, and restores its newest if it has one: the variables,
  // the optimiser's moments and its count of steps, which is the result. `inputs` only show the
  // shapes and layouts to compile for.
  absl::StatusOr<int64_t> resume(const CheckpointOptions& options, const Tensors& inputs);
  // Writes a checkpoint of the present step, and waits until it is safe on disk.
  absl::Status checkpoint();

  // Records the calls between these two into a file for `troupe trace`. A trace is of one plan:
  // that of the first of those calls.
  absl::Status start_trace(const TraceOptions& options);
  absl::Status finish_trace();

  // As last built. Before any call, it is built for GraphOptions::inputs, which needs no memory.
  absl::StatusOr<proto::Job> job();
  absl::StatusOr<std::string> job_text();
  // That job's variables. Saved, they are the file that `troupe run --load` takes.
  absl::StatusOr<StateDict> state_dict();

 private:
  class Implementation;
  using Build = std::function<Tensors(const Tensors&)>;

  Graph(GraphOptions options, size_t inputs, Build build);
  static Tensor First(const absl::StatusOr<Tensors>& outputs);

  template <typename Function, typename... Inputs>
  static constexpr size_t CountInputs() {
    static_assert(sizeof...(Inputs) <= 32, "build must take a `const Tensor&` for each input");
    if constexpr (std::is_invocable_v<Function&, Inputs...> || sizeof...(Inputs) > 32) {
      return sizeof...(Inputs);
    } else {
      return CountInputs<Function, Inputs..., const Tensor&>();
    }
  }
  template <typename Function, size_t... kIndices>
  static Build Spread(Function build, std::index_sequence<kIndices...> /*indices*/) {
    return [build = std::move(build)]([[maybe_unused]] const Tensors& inputs) mutable {
      return Tensors{build(inputs[kIndices]...)};
    };
  }

  std::unique_ptr<Implementation> implementation_;
};

}  // namespace troupe::api
