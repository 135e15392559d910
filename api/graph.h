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
