// How op definitions and passes append nodes to a graph.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "job/graph/graph.h"

namespace troupe {

class Builder {
 public:
  // What the nodes that follow have in common.
  struct Context {
    const Placement* placement = nullptr;
    int origin = 0;
    Role role = Role::kForward;
    bool recompute = false;
    bool training = false;
    uint64_t seed = 0;
  };

  Builder(Graph& graph, const Context& context) : graph_(graph), context_(context) {}
  // Continues where `node` is.
  Builder(Graph& graph, const Node& node, Role role)
      : Builder(graph, {.placement = node.placement, .origin = node.origin, .role = role}) {}

  Graph& graph() const { return graph_; }
  const Context& context() const { return context_; }
  const TensorType& type(ValueId value) const { return graph_.type(value); }
  const Shape& shape(ValueId value) const { return graph_.shape(value); }
  // Where this op's random numbers come from.
  ops::Random Random() const;

  // Appends a node whose output types the op infers, and returns its first output. The others are
  // numbered after it. The op must take these inputs, so check first what comes from a user.
  ValueId Emit(Op op, ValueIds inputs = {});
  ValueId EmitLoop(Loop loop, ValueIds inputs);
  Node& last_node() const { return graph_.nodes.back(); }

  ValueId Constant(TensorType type, double value);
  ValueId Scale(ValueId x, double factor);
  ValueId Cast(ValueId x, DType dtype);
  ValueId Reshape(ValueId x, Shape shape);
  ValueId Transpose(ValueId x, const Shape& permutation);
  ValueId Slice(ValueId x, int64_t axis, int64_t start, int64_t size);
  // Keeps the summed axes, with size 1.
  ValueId Sum(ValueId x, Shape axes);
  // Undoes broadcasting: sums `x` down to `shape`.
  ValueId SumTo(ValueId x, const Shape& shape);

  // Once layouts are chosen, nodes are added with theirs. Returns `x` if it has that layout.
  ValueId Reshard(ValueId x, const Layout& layout, std::string cause);
  // Gives the last node's outputs a layout.
  ValueId Placed(ValueId first_output, const Layout& layout);

 private:
  ValueId Append(Op op, ValueIds inputs, std::vector<TensorType> outputs);

  Graph& graph_;
  Context context_;
};

// What an op's gradient rule is given: the forward node and the gradients of its outputs.
class Backward : public Builder {
 public:
  Backward(Graph& graph, const Node& forward, ValueIds output_gradients, std::vector<bool> wanted)
      : Builder(graph, forward, Role::kBackward),
        forward_(forward),
        output_gradients_(std::move(output_gradients)),
        wanted_(std::move(wanted)),
        gradients_(wanted_.size(), kNoValue) {}

  const Node& forward() const { return forward_; }
  template <typename Attributes>
  const Attributes& attributes() const {
    return forward_.op.As<Attributes>();
  }
  ValueId input(int index) const { return forward_.inputs[index]; }
  ValueId output(int index = 0) const { return forward_.outputs[index]; }
  // Zeros for an output that the loss does not depend on.
  ValueId output_gradient(int index = 0);

  bool Wants(int input) const { return wanted_[input]; }
  void Give(int input, ValueId gradient) {
    if (Wants(input)) gradients_[input] = gradient;
  }
  const ValueIds& gradients() const { return gradients_; }

 private:
  const Node& forward_;
  ValueIds output_gradients_;  // kNoValue where there is none.
  std::vector<bool> wanted_;
  ValueIds gradients_;
};

// The Philox key of the tensor with this name. Stored runs depend on it, so it never changes.
uint64_t RandomKeyOf(uint64_t seed, std::string_view name);

}  // namespace troupe
