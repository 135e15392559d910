// The compiler's one representation of a job: logical tensors and the ops between them, in an order
// that can run. Passes fill in gradients, layouts and timing; lowering then takes one rank's share.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "job/kinds/op.h"
#include "job/layout/layout.h"
#include "job/layout/sharding_rule.h"

namespace troupe {

struct Loop;

using ValueId = int;
inline constexpr ValueId kNoValue = -1;
// A node's operands lie in the node, which spares each pass a cache miss for each list.
using ValueIds = absl::InlinedVector<ValueId, 4>;

struct Value {
  std::string name;
  TensorType type;
  Layout layout;  // Has no SBP until layouts are chosen.
  // Exists anew for each micro-batch, and its shape is one micro-batch's.
  bool per_micro_batch = false;
};

enum class Role : uint8_t { kForward, kBackward, kUpdate };

// The op of the job that a node was made for.
struct Origin {
  std::string description;  // As in "gpt.txtpb:41: matmul 'h0.up'".
  std::string name;
  bool has_own_sbp = true;  // If it has an SBP, the user wrote it, and no layout flag did.
  int chunk = 0;            // Of the pipeline; see job/schedule/chunks.h.
};

struct Node {
  Op op;
  ValueIds inputs;
  ValueIds outputs;
  const Placement* placement = nullptr;
  int origin = 0;  // In Graph::origins.
  Role role = Role::kForward;
  std::shared_ptr<const Loop> loop;  // Of a while_loop; see loop.h.

  // What the job asks of the first output. Empty: nothing.
  Sbps required_sbp;
  bool recompute = false;
  // The tensor whose gradient the first output is. The gradient follows that tensor's layout where
  // this is free, and for an identity always.
  ValueId gradient_of = kNoValue;

  bool per_micro_batch = false;
  bool background = false;  // It communicates on that stream of job/plan/plan.proto.
  int phase = 0;            // See job/schedule/phases.h.

  // For nodes that communicate: why, and the variables whose gradients they reduce.
  std::string cause;
  std::vector<std::string> gradients;

  // For a node that does the work of several: their names. Empty: its first output's.
  std::string label;
  bool overwrites = false;  // Its first output takes the memory of OpDefinition::spare_input.
  // In a run of nodes that take their rows a chunk at a time: how many are left, with this one.
  int chunked = 0;

  template <typename... Kinds>
  bool Is(const Kinds&... kinds) const {
    return op.Is(kinds...);
  }
  // Each appends an optional operand, and returns the attribute that names it.
  ops::OptionalInput AddInput(ValueId value);
  ops::OptionalOutput AddOutput(ValueId value);
};

struct Variable {
  std::vector<std::string> names;  // The root's first, then its ties'.
  int job_index = 0;               // Of the root, in the job's list.
  ValueId value = kNoValue;
  bool trained = false;
  ValueId gradient = kNoValue;
  bool stored_as_bf16 = false;  // Its value is F32 until ChoosePrecision.
};

struct NamedValue {
  std::string name;
  ValueId value = kNoValue;
};

// Starts the name of a metric that the job asks for, which its tensor's name follows.
inline constexpr std::string_view kJobMetric = "metric ";

// Runs once, before all others.
inline constexpr int kProloguePhase = -1;

// The one order in which all ranks run the other phases; see job/schedule/timetable.h.
struct Timetable {
  // A phase's nodes that run once a step run with the last micro-batch.
  struct Turn {
    int phase = 0;
    int64_t micro_batch = 0;
  };
  std::vector<Turn> turns = {{}};
  std::vector<bool> transfers = {false};  // By phase: whether it sends between stages.
  // For reports, as PlannedPipeline in job/plan/plan.proto. No name: there is no pipeline.
  std::string schedule;
  int chunks = 1;
  double bubble = 0;
};

struct Graph {
  std::vector<std::shared_ptr<const Placement>> placements;
  const Placement* all_ranks = nullptr;
  std::vector<Origin> origins;
  // References stay valid while passes append to these, and neither is ever held twice to grow.
  std::deque<Value> values;
  std::deque<Node> nodes;

  std::vector<Variable> variables;
  std::vector<NamedValue> outputs;
  // Scalars that every rank learns after each step. The loss, where there is one, is the first.
  std::vector<NamedValue> metrics;
  // The results of nodes that change a variable in place, such as a running mean.
  ValueIds effects;
  int64_t micro_batches = 1;
  Timetable timetable;
  std::vector<std::string> notices;  // The slow paths that passes took, for the user.

  const TensorType& type(ValueId value) const { return values[value].type; }
  const Shape& shape(ValueId value) const { return values[value].type.shape; }
  const Layout& layout(ValueId value) const { return values[value].layout; }

  ValueId AddValue(Value value);
  // Takes the nodes out, and hands them in order to visit(Node), which may append new ones. The old
  // list is freed on the way, so the new one reuses its memory while that is in the cache.
  template <typename Visit>
  void DrainNodes(Visit visit) {
    for (std::deque<Node> old = std::exchange(nodes, {}); !old.empty(); old.pop_front()) {
      visit(std::move(old.front()));
    }
  }
  // The placement with these ranks and this mesh, which is added if it is new.
  const Placement* Intern(Placement placement);
  OperandShapes ShapesOf(const Node& node) const;
  // For plans and traces.
  const std::string& NameOf(const Node& node) const;

  // Calls visit(ValueId&) for the values that must be there at the end of a step.
  template <typename Visit>
  void ForEachResult(Visit visit) {
    for (NamedValue& output : outputs) visit(output.value);
    for (NamedValue& metric : metrics) visit(metric.value);
    for (ValueId& effect : effects) visit(effect);
    for (Variable& variable : variables) {
      if (variable.gradient != kNoValue) visit(variable.gradient);
    }
  }
};

// For each value, the index of the node that makes it, or -1.
std::vector<int> Producers(const Graph& graph);
// For each value, how many node inputs it is.
std::vector<int> UseCounts(const Graph& graph);
// For each value, whether it comes from a node of this kind, directly or not.
std::vector<bool> DependsOn(const Graph& graph, OpKind kind);
// Extends the marked values by all that they are computed from.
void MarkAncestors(const Graph& graph, std::vector<bool>& marked);
bool AnyMarked(const ValueIds& values, const std::vector<bool>& marked);

}  // namespace troupe
